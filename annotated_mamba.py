# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown] nav="Where we are going"
# # The Annotated Mamba
#
# Mamba reads a sequence with one line of arithmetic, $h_t = a_t h_{t-1} + b_t$. This tutorial
# follows that line from a thermometer in a cup of water to a GPU kernel, forward and backward, that
# outruns the official one. You need PyTorch and calculus, and no experience of GPUs.

# %% [markdown] tags=["actions"]
# Read on, or run every cell: this is a notebook, and it works with or without a GPU.

# %% tags=["hide"]
import os
import sys
from functools import partial
from pathlib import Path

import torch

os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Let a * h + b be one instruction.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is first imported.
if "__file__" in globals():  # A plain script, in a checkout.
    sys.path.insert(0, str(Path(__file__).parent / "kernels"))

from figures import charts, results, style
from figures.charts import devices, in_jax
from figures.claims import shows, slope, states
from figures.diagrams import (
    backward,
    block,
    hardware,
    influence,
    memory,
    pointers,
    rounding,
    scans,
    thermometer,
    trace,
    tuning,
)
from figures.ladder import growth, timings
from figures.ladder.table import RunningTable, show_table
from figures.notebook import figure, source
from figures.results import BOTH, FORWARD

style.use()
table = RunningTable(globals())

# %% tags=["hide-input"]
chart = charts.headline()
shows(chart, "we lead at every length", lambda y: y.idxmax(axis=1) == "our kernel", "speed")
figure(
    chart,
    caption=f"Where we end up, on one {results.hardware()}: in the GPU's time, ahead of the "
    "official kernel, mamba-ssm's, at every length here. Over six model-sized shapes ours is "
    f"{results.speedup(FORWARD):.1f} times as fast, and {results.speedup(BOTH):.1f} times with "
    "the backward pass. mambapy is a library that does it in plain PyTorch.",
    alt="The measured speed of this tutorial's Triton kernel beside mamba-ssm's CUDA kernel.",
)

# %% [markdown]
# ## The route
#
# A Transformer keeps every token that it has read, and looks back over all of them for each new
# one. [Mamba](https://arxiv.org/abs/2312.00752), by Albert Gu and Tri Dao, keeps a state of fixed
# size, and lets each token decide how much of that state to overwrite. Computing all the states of
# a sequence is called a **scan**. It is a three-line loop, and making it fast takes the rest of
# these pages.
#
# We first [find out where the line comes from](#discretization). Then we compute it four ways in
# PyTorch: by a [loop](#the-sequential-scan), a [tree](#associativity-and-blellochs-tree),
# [logarithms](#log-space) and [chunks](#chunks-and-carries). We [count what that
# costs](#where-the-time-goes), [learn Triton](#triton-from-nothing), and climb a ladder of eight
# small kernels to a [forward](#the-fused-forward) and a [backward
# pass](#recomputation-and-the-fused-backward) of your own, with ten puzzles on the way. Six [short
# diffs](#closing-the-gap) then make them fast, and ready you to read the kernel that you would
# [import](site/pages/migrating.md). We [train a model](#the-mamba-block-trained) on it, watch it
# learn what to ignore, and [make the rest of it fast](#a-faster-model) too. A ninth rung and one
# more puzzle turn the scan into matrix products, which is
# [Mamba-2](#mamba-2-the-scan-as-matrix-products). Last, we take it to [many
# devices](#one-sequence-many-devices), and to [JAX](#the-scan-in-jax). By the end you should be
# able to write the kernel yourself, and to predict its speed on the back of an envelope.
#
# Every cell builds on the cells above it, and on this one. To paste them into a script or notebook
# of your own, put it in [a clone](site/pages/building.md#install), and run
# `pip install -e ".[figures]"` there. (Triton does not work at the `>>>` prompt.)

# %%
import math
import os

import pandas as pd
import torch
import torch.nn.functional as F

from figures.claims import holds
from figures.notebook import check, relative_error
from mamba_kernels import discretize, scan, selective_scan

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is first imported.

# %% [markdown]
# Each line that starts with ✓ was printed by `check(claim, got, want)`, which stops the build if
# the two differ by more than one part in 100,000. `holds` does the same, silently, for a claim that
# is true or false. Listings that name a file come from the package, `mamba_kernels`, and are for
# reading, not pasting.
#
# ## Four symbols, four colours
#
# $$
# {\color{#2589cc} h_t} = {\color{#d98e00} a_t} \, {\color{#2589cc} h_{t-1}} + {\color{#009e73} b_t}
# $$
#
# | Symbol | Name | Role |
# |---|---|---|
# | ${\color{#009e73} b_t}$ | token | what step $t$ adds, made from the input $u_t$ |
# | ${\color{#d98e00} a_t}$ | gate | the share of the past that it keeps, set by $\Delta_t$ |
# | ${\color{#2589cc} h_t}$ | state | all that is remembered after it |
# | ${\color{#cc6699} g_t}$ | gradient | how much the loss cares about $h_t$ |
#
# We call $b_t$ the token because it is what a token of text has become by the time that it reaches
# the scan. Steps run from $0$ to $L - 1$, and $h_{-1}$ is zero unless we say otherwise. There are
# `batch` sequences, each with `dim` channels, and each channel has $N$ states. The paper calls our
# input $x$; we follow its code, which says `u`.

# %% [markdown] tags=["exercise"]
# Run these lines. They compute Mamba's scan by a loop and by a tree. Will the two agree to the
# last bit?

# %%
import torch

from mamba_kernels import selective_scan

torch.manual_seed(0)
batch, dim, L, N = 2, 4, 50, 16
u, delta = torch.randn(batch, dim, L), 0.1 * torch.rand(batch, dim, L)
A = -torch.arange(1.0, N + 1).repeat(dim, 1)
B, C = torch.randn(2, batch, N, L)

by_loop = selective_scan(u, delta, A, B, C, method="sequential")
by_tree = selective_scan(u, delta, A, B, C, method="blelloch")

# %% [markdown] tags=["answer"]
# No. They group the same arithmetic differently, and so they round differently. fp32 carries about
# seven digits, and that is the most agreement we can ever ask for.

# %% tags=["answer"]
check("the tree agrees with the loop", by_tree, by_loop)
holds("it does not to the last bit", not torch.equal(by_tree, by_loop))

# %% [markdown] page="discretization"
# # Discretization
#
# *Where do the gates and the tokens come from?*
#
# Take a thermometer that reads 0 °C, and a row of eight cups of water. Dip it in each cup in turn.
# It is a slow thermometer, so it never quite reaches one cup's temperature before you move it to
# the next, and its reading is always a blend of the cups so far. It has a memory.
#
# You control one thing: how long each dip lasts. A long dip overwrites the past, and a short one
# barely registers. Cups 2 and 5 (we count from 0) are somebody's tea, so you skip them, with a dip
# of no time at all. These eight cups will stay with us all the way into the GPU.

# %%
cups = torch.tensor([40.0, 60, 95, 0, 30, 85, 60, 20])  # u, in °C
dips = math.log(2) * torch.tensor([1.0, 1, 0, 2, 1, 0, 1, 1])  # delta, in seconds

# %% tags=["hide-input"]
figure(
    thermometer.dips(cups, dips),
    caption="The reading chases each cup's temperature, and closes half the gap in every 0.69 "
    "s. We want the dots, the readings at the ends of the dips, without tracing the "
    "curve between them.",
    alt="A temperature curve rises and falls towards six horizontal bars, one for each cup "
    "that is visited. Two hot cups are skipped and leave no mark.",
)

# %% [markdown]
# ## From a curve to a recurrence
#
# The reading $h$ moves at a rate equal to its distance from the cup's temperature $u$, so
# $h' = u - h$. That is the case $A = -1$, $B = 1$ of a **state space model**:
#
# $$
# {\color{#2589cc} h}' = A \, {\color{#2589cc} h} + B \, {\color{#009e73} u}
# $$
#
# A negative $A$ makes the state leak away, and $B$ lets the input in. During one dip $u$ is
# constant, and then we can solve the equation exactly. The state has a resting point,
# $h_\text{rest} = -Bu/A$, where its slope is zero. The gap to that point obeys
# $(h - h_\text{rest})' = A \, (h - h_\text{rest})$, so a dip of length $\Delta$ multiplies the gap
# by $e^{\Delta A}$:
#
# $$
# h_t - h_\text{rest} = e^{\Delta_t A} \, (h_{t-1} - h_\text{rest})
# $$
#
# Put $h_\text{rest}$ back in and collect the terms, and there is our line:
#
# $$
# {\color{#2589cc} h_t} = \underbrace{{\color{#d98e00} e^{\Delta_t A}}}_{a_t} \,
# {\color{#2589cc} h_{t-1}} +
# \underbrace{{\color{#009e73} \frac{e^{\Delta_t A} - 1}{A} B \, u_t}}_{b_t}
# $$
#
# This rule is called **zero-order hold**, because it holds the input still for the length of a
# step. The paper writes $\bar A$ for the gate, and $\bar B$ for the factor in front of $u_t$.

# %% [markdown] tags=["aside"]
# **Why $u_t$, and not $u_{t-1}$?**
#
# Control textbooks label a state by the moment that a step *starts*, and so they print $u_{t-1}$.
# We label it by the moment that the step ends: $h_t$ is the reading as the thermometer leaves cup
# $t$. The physics is the same. Our labels let output $t$ see input $t$, which is what a language
# model wants.

# %% [markdown]
# ## Three cheaper rules
#
# **Euler's rule** follows the starting slope for the whole step:
# $h_t = h_{t-1} + \Delta (A h_{t-1} + B u_t)$. The **bilinear rule** follows the mean of the slopes
# at the two ends, and solves for $h_t$. **Mamba's rule** is a mixture, with the exact gate and
# Euler's token. Here are all four, from
# [discretization.py](kernels/mamba_kernels/discretization.py). `exprel(x)` is $(e^x - 1)/x$,
# computed so that it stays accurate near zero.

# %% tags=["hide-input"]
source("discretization.py", "zoh", "euler", "bilinear", "mamba")

# %% tags=["hide-input"]
chart = thermometer.rules()
for dip, rows in chart.layer[1].data.groupby("delta"):
    h = rows.pivot(index="time", columns="rule", values="h")
    curve, swing = 40 * (1 - math.e**-h.index), (h["Euler"] - 40).abs()
    holds("zero-order hold is on the curve", (h["zero-order hold"] - curve).abs() < 0.1)
    holds("Euler's swings grow past 2", (swing.iloc[-1] > swing.iloc[0]) == (dip > 2))
    holds("Mamba's rule is calm", h["Mamba's rule"].is_monotonic_increasing)
    holds("Mamba's rule settles too high", h["Mamba's rule"].iloc[-1] > 40)
    holds("they draw together", dip > 0.2 or h.sub(curve, axis=0).abs().max(axis=None) < 5)
figure(
    chart,
    caption="One long dip in a 40 °C cup; the broad band is the exact curve. Drag Δ down "
    "and the rules draw together. Drag it past 2 and Euler's swings grow. The dots of "
    "zero-order hold never leave the band, and Mamba's rule stays calm but settles too "
    "high.",
    alt="Four stepwise approximations to a curve that rises to 40 degrees, with a slider "
    "for the step size.",
)

# %% [markdown]
# Back to the eight cups, whose dips were chosen to give gates that you can multiply in your head.
# `discretize` applies a rule, and `scan` runs the recurrence. To check the algebra, we also
# simulate the thermometer by brute force, in 100,000 tiny steps for each cup.

# %%
gates, B_bar = discretize(dips, A=torch.tensor(-1.0), B=torch.tensor(1.0), rule="zoh")
tokens = B_bar * cups
readings = scan(gates, tokens)
print(f"{gates = }\n{tokens = }\n{readings = }")

h, simulated = 0.0, []
for cup, dip in zip(cups.tolist(), dips.tolist(), strict=True):
    for _ in range(100_000):
        h += (cup - h) * dip / 100_000
    simulated.append(h)
check("eight steps give what 800,000 tiny ones do", readings, simulated)

# %% [markdown] tags=["aside"]
# **Why does Mamba's code use $\Delta B$, when its paper prints zero-order hold?**
#
# It is simpler, and [Albert Gu reports](https://github.com/state-spaces/mamba/issues/114) that it
# does not change how well the model does. For a small step, $e^{\Delta A} - 1 \approx \Delta A$, so
# the two tokens nearly agree. For a large step they differ, but nobody is simulating a real
# thermometer: $B$ and $\Delta$ are learned, and they learn to suit the rule. What has to be right
# is the gate, which compounds over thousands of steps, and Mamba keeps that exact.
#
# Released checkpoints were trained with $\Delta B$, so that is our default, and the rule in every
# later derivation. Pass `rule="zoh"` for the paper's.

# %% [markdown] tags=["aside"]
# **Why discretize at all? Text has no clock.**
#
# You could learn $a_t$ and $b_t$ directly, and some recurrent networks do. Discretizing is a
# convenient way to write them. With $A < 0$ and $\Delta > 0$ the gate lies between 0 and 1,
# whatever the optimizer does. One number, $\Delta$, ties forgetting the past to admitting the
# present. And a memory lasts about $1 / (\Delta |A|)$ steps, so you can spread the initial memories
# from one step to a thousand on purpose.

# %% [markdown] tags=["exercise"]
# With $A = -1$, at what $\Delta$ does Euler's rule start to diverge? Mamba's fastest state starts
# at $A = -16$. What is its limit?

# %% [markdown] tags=["answer"]
# Euler's gate is $1 + \Delta A$, and the state grows without bound once that falls below $-1$, at
# $\Delta > 2/|A|$. The limits are 2 and 0.125. A model that chooses its own $\Delta$ would soon
# cross the second.

# %% tags=["answer"]
for step in (0.12, 0.13):
    a, b = discretize(torch.full((200,), step), torch.tensor(-16.0), torch.tensor(1.0), "euler")
    print(f"delta = {step}: after 200 steps, h = {scan(a, b)[-1]:.3g}")

# %% [markdown] tags=["exercise"]
# Leave the thermometer in a 40 °C cup for ever. With $\Delta = 1$, where does Mamba's rule settle?

# %% [markdown] tags=["answer"]
# A settled state obeys $h = a h + b$, so $h = b / (1 - a) = 40 \Delta / (1 - e^{-\Delta})$. That is
# {{ 40 / (1 - math.exp(-1)):.0f }} °C: a poor thermometer, but only by a factor, which a learned
# $B$ can absorb.

# %% [markdown] tags=["remember"]
# A leaky state, held at one input for a time $\Delta$, gives $a = e^{\Delta A}$ and, in Mamba,
# $b = \Delta B u$. A large $\Delta$ overwrites the state and a small one preserves it.
# ([Code](kernels/mamba_kernels/discretization.py#discretize),
# [test](tests/test_discretization.py#test_each_rule).)

# %% [markdown] page="selection"
# # Convolution, until selection
#
# *Our dips had different lengths. What would we gain, and lose, if they were all the same?*
#
# Unroll the recurrence, and each state turns out to be a weighted sum of the tokens so far. A token
# enters at step $s$, and every later gate shrinks it:
#
# $$
# {\color{#2589cc} h_t} = \sum_{s \le t} {\color{#d98e00} a_t \, a_{t-1} \cdots a_{s+1}} \;
# {\color{#009e73} b_s}
# $$
#
# The weights form a triangular matrix, much like an attention pattern. We will call it the
# **influence matrix**. Multiply each column by its $\bar B_s$, and you have the share of each cup
# in each reading.

# %% tags=["hide-input"]
chart = influence.fixed_and_selective(dips, cup=3)
for dip, rows in chart.layer[0].data.groupby("delta"):
    left, right = rows.query("s < 8"), rows.query("s > 8").eval("s = s - 9")
    holds("the columns are alike", left.groupby(left.eval("t - s"))["share"].nunique() == 1)
    skipped = [2, 5] if dip else [2, 3, 5]
    holds("skipped cups have no share", right["share"][right["s"].isin(skipped)] == 0)
    holds("a long dip blots out the past", dip < 3 or right.query("s < 3 <= t")["share"] < 5)
figure(
    chart,
    caption="The percentage of each cup (column) in each reading (row). On the left every "
    "column is the same column, shifted. On the right, the tea's columns are empty. "
    "Raise cup 3's Δ and it blots out the cups before it; lower it to 0 and cup 3 "
    "vanishes too.",
    alt="Two triangular heat maps. With a fixed step each diagonal is constant. With a "
    "selective step some columns are zero and others persist.",
)

# %% [markdown]
# ## A fixed step is a convolution
#
# If $\Delta$ never changes, the product of gates is just $a^{t-s}$. The weight depends on how long
# ago an input came, and on nothing else:
#
# $$
# h_t = \sum_{k=0}^{t} K_k \, u_{t-k}, \qquad K_k = a^k \bar B
# $$
#
# That is a convolution with the filter $K$. A Fourier transform turns convolution into
# multiplication, so all $L$ outputs can be had at once, with no loop. This is how Mamba's ancestor
# S4 trains.

# %%
a, B_bar = discretize(torch.tensor(0.7), torch.tensor(-1.0), torch.tensor(1.0), "zoh")
K = a ** torch.arange(8) * B_bar
spectrum = torch.fft.rfft(K, n=16) * torch.fft.rfft(cups, n=16)  # padded, so as not to wrap round
convolved = torch.fft.irfft(spectrum)[:8]

check("with a fixed step, the scan is a convolution", convolved, scan(a, B_bar * cups))
print(convolved.round())

# %% [markdown]
# Look at cup 2's reading, though. It has jumped to {{ convolved[2]:.0f }} °C, because we dipped
# into the tea. A filter can say "ignore whatever came two steps ago". It cannot say "ignore tea",
# since it was fixed before anyone saw the cups. Nor can it hold a value while it waits: a gate near
# 1 remembers well, but only by admitting almost nothing, from the good cups and the bad alike.
#
# ## Let the input choose
#
# Mamba's central idea, **selection**, is to look at each input before deciding how long to dip. A
# small learned projection of the input gives a number $x_t$, and
#
# $$
# {\color{#d98e00} \Delta_t} = \operatorname{softplus}(x_t) = \log(1 + e^{x_t})
# $$
#
# makes it positive. Now the model can skip a token ($\Delta \to 0$, so $a = 1$ and $b = 0$), or
# start afresh ($\Delta$ large, so $a = 0$). The price is the convolution. No two columns of the
# matrix are alike, there is no filter to transform, and we are back to running the recurrence.
#
# ## More than one thermometer
#
# One number is not much of a memory. So each channel dips $N$ thermometers at once, usually 16, and
# each has its own leak $A_n$. The fast ones report the last few tokens, and the slow ones the last
# few hundred. Two more projections of the input decide how strongly to write to each, $B_{t,n}$,
# and how much to listen to each, $C_{t,n}$:
#
# $$
# \begin{aligned}
# {\color{#2589cc} h_{t,n}} &= {\color{#d98e00} e^{\Delta_t A_n}} \,
# {\color{#2589cc} h_{t-1,n}} + {\color{#009e73} \Delta_t B_{t,n} u_t} \\
# y_t &= \sum_n C_{t,n} \, {\color{#2589cc} h_{t,n}} + D \, u_t
# \end{aligned}
# $$
#
# The last term, with one learned number $D$, lets the input skip past the states. The states never
# touch one another, which is what people mean when they say that $A$ is diagonal. A whole layer is
# just very many copies of our one scalar recurrence.

# %% tags=["hide-input"]
figure(
    thermometer.many_speeds(),
    caption="One channel's sixteen states as Mamba initialises them, with A = −1, −2, …, −16, "
    "here at Δ = 0.01. Each forgets an input at its own pace, so together they hold a "
    "rough record of when things happened.",
    alt="Sixteen exponential decay curves, the slowest lasting a few hundred steps and the "
    "fastest about twenty.",
)

# %% [markdown] tags=["aside"]
# **How can a fixed state survive a million tokens?**
#
# By refusing most of them. A memory fades by $e^{A \sum \Delta}$, so it ages with the time spent in
# cups, not with the number of cups. A million skipped tokens take no time at all. This works when
# little of the sequence matters. A fixed state cannot keep a million tokens that all matter, and it
# has to decide what matters before it hears the question. That is where attention, which keeps
# everything, still has the advantage.

# %% [markdown] tags=["exercise"]
# Take one state with $A = -1$ and $B = 1$, zero-order hold, and
# $\Delta_t = \operatorname{softplus}(x_t)$. Show that
# $h_t = (1 - \sigma(x_t)) \, h_{t-1} + \sigma(x_t) \, u_t$, where $\sigma$ is the sigmoid. Does
# this still hold under Mamba's rule?

# %% [markdown] tags=["answer"]
# The gate is $a = e^{-\log(1 + e^x)} = 1/(1 + e^x) = 1 - \sigma(x)$, and
# $\bar B = (a - 1)/(-1) = \sigma(x)$. So the update gate of a classic recurrent network is a
# discretized thermometer: this is Theorem 1 of the paper. Under Mamba's rule the gate is the same,
# but $\bar B$ is $\operatorname{softplus}(x)$, which is near $\sigma(x)$ only for very negative
# $x$.

# %% tags=["answer"]
x = torch.linspace(-5, 5, 101)
a, B_bar = discretize(F.softplus(x), torch.tensor(-1.0), torch.tensor(1.0), "zoh")
check("the gate is 1 - sigmoid(x)", a, 1 - x.sigmoid())
check("the input's weight is sigmoid(x)", B_bar, x.sigmoid())

# %% [markdown] tags=["remember"]
# Fixed parameters weigh an input by its age, and make a convolution. Selective $\Delta$, $B$ and
# $C$ weigh it by its content, and leave us with a scan.
# ([Code](kernels/mamba_kernels/selective/definition.py#definition),
# [test](tests/selective/test_selective.py#test_every_form_of_B_and_C).)

# %% [markdown] page="sequential"
# # The sequential scan
#
# *The convolution is gone. How bad is it to just run the loop?*
#
# The loop is the definition, and every cleverer method will have to agree with it. It takes $L$
# turns, each of which multiplies and adds along all the other axes at once.

# %% tags=["hide-input"]
source("scans/sequential.py", "sequential_scan")

# %% [markdown]
# Mamba's **selective scan** wraps that loop in what we have met so far, with two finishing touches.
# Each channel adds a learned bias to its raw step size before the softplus. And the result is
# multiplied by $\operatorname{silu}(z) = z \, \sigma(z)$, where $\sigma$ is the sigmoid and $z$ is
# a second input that can mute a channel. (The code calls this a gate too. We keep that word for
# $a$.) For one channel:
#
# $$
# \begin{aligned}
# \Delta_t &= \operatorname{softplus}(\text{delta}_t + \text{bias}) && \text{step size} \\
# a_{t,n},\, b_{t,n} &= e^{\Delta_t A_n},\; \Delta_t B_{t,n} u_t && \text{discretize} \\
# h_{t,n} &= a_{t,n} h_{t-1,n} + b_{t,n} && \text{scan} \\
# y_t &= \textstyle\sum_n C_{t,n} h_{t,n} + D u_t && \text{read out} \\
# \text{out}_t &= y_t \operatorname{silu}(z_t) && \text{mute}
# \end{aligned}
# $$
#
# These five lines are everything that our kernel will compute. Notice who shares what. $B$ and $C$
# change with time, but all the channels share them. $A$ differs between channels, but never changes
# with time.
#
# | Tensor | Shape |
# |---|---|
# | `u`, `delta`, `z`, `out` | (batch, dim, L) |
# | `B`, `C` | (batch, N, L) |
# | `A` | (dim, N) |
# | `D`, `delta_bias` | (dim,) |
#
# Here are the five lines as a loop. Run in float64 on a small random sample, it will be our source
# of truth.

# %%
from figures.measure.inputs import mamba_inputs


def selective_loop(u, delta, A, B, C, D, z, delta_bias):
    delta = F.softplus(delta + delta_bias[:, None])
    h, read = 0, []
    for t in range(u.shape[-1]):
        a = torch.exp(delta[:, :, t, None] * A)  # (batch, dim, N)
        b = (delta[:, :, t] * u[:, :, t])[:, :, None] * B[:, None, :, t]
        h = a * h + b
        read.append((C[:, None, :, t] * h).sum(-1))  # (batch, dim)
    y = torch.stack(read, dim=-1) + D[:, None] * u
    return y * F.silu(z)


sample = mamba_inputs(batch=2, dim=3, length=37, N=4, dtype=torch.float32, device="cpu")
truth = selective_loop(**{name: x.double() for name, x in sample.items()})

# %% [markdown]
# The package takes the same lines in another order. It makes every gate and token first, hands them
# to a scan, and reads out afterwards. That puts a socket in the middle, `method`, into which any
# scan algorithm can be plugged. (It also allows for complex states, and for several sequences
# packed into one row. We will need neither.)

# %% tags=["hide-input"]
source("selective/definition.py", "definition")

# %%
out = selective_scan(**sample, delta_softplus=True, method="sequential")
check("discretize, scan and read out give the five equations", out, truth)

# %% [markdown]
# ## Two things are wrong with it
#
# Let us fix a real size to think about: one layer of the smallest released Mamba, training on 8
# sequences of 2,048 tokens, with 1,536 channels and $N = 16$. We will call this **our layer**. Its
# inputs are in bf16, two bytes a number, and its states in fp32, four.

# %%
LAYER = {"batch": 8, "dim": 1536, "L": 2048, "N": 16}

# %% tags=["hide-input"]
figure(
    memory.tensors_to_scale(**LAYER),
    caption="Our layer's tensors, with area in proportion to bytes. The three big ones are "
    "neither given to us nor wanted by anyone. They exist only between the lines of the "
    "program.",
    alt="Three large squares for the gates, tokens and states dwarf the small squares for "
    "the inputs and the output.",
)

# %% [markdown]
# The first problem is **size**. The gates, tokens and states each have an axis of $N$ that the
# inputs lack, and autograd keeps such tensors, for every layer, until the backward pass.
#
# The second is **waiting**. A GPU gets its speed by doing a hundred thousand things at once, and
# step $t$ cannot start until step $t - 1$ has finished. With one long sequence and few channels,
# most of the chip has nothing to do.
#
# Here is the first row of a table that will grow to the end of the tutorial. It gives the time for
# our layer, and the most memory in use beyond the inputs. Below it stands the official kernel. If
# you run the notebook on a GPU, it adds a column for your own card.

# %% tags=["hide-input"]
table.add("loop")

# %% [markdown]
# The next three chapters attack the waiting. Then we will count, and find that size was the bigger
# problem.

# %% [markdown] tags=["exercise"]
# How many bytes do the states $h$ of our layer take? The model has 24 layers. Would their states
# alone fit on a 16 GB card?

# %% [markdown] tags=["answer"]
# There are $8 \times 1536 \times 16 \times 2048$ of them, at four bytes each:
# {{ 4 * math.prod(LAYER.values()) / 1e9:.1f }} GB, which is 32 times the size of `u`. All the
# layers come to {{ 24 * 4 * math.prod(LAYER.values()) / 1e9:.0f }} GB, for a model whose weights
# take half a gigabyte.

# %% [markdown] tags=["exercise"]
# When the model *generates* text, a token at a time, how much must this layer's scan keep for one
# sequence? An attention layer of the same model would keep two vectors of 768 bf16 numbers for each
# token. At what length do the two break even?

# %% [markdown] tags=["answer"]
# Only the latest state: $1536 \times 16 \times 4$ bytes, or 96 KiB, for ever. Attention adds 3 KiB
# a token, and passes that after 32 tokens. For generating, the plain loop is just the right
# algorithm, and
# [`selective_state_update`](kernels/mamba_kernels/step/api.py#selective_state_update) is one turn
# of it. Our troubles come when the whole sequence is there at once.

# %% [markdown] tags=["remember"]
# The selective scan is discretize, scan, read out. Written plainly it takes $L$ steps in a row, and
# makes tensors with $N$ times as many numbers as its input.
# ([Code](kernels/mamba_kernels/scans/sequential.py#sequential_scan),
# [test](tests/scans/test_scan.py#test_both_directions).)

# %% [markdown] page="blelloch" nav="Blelloch's tree"
# # Associativity and Blelloch's tree
#
# *Each state needs the one before it. How could any of this happen in parallel?*
#
# Suppose that a friend takes the last four cups, and wants to start before you have finished the
# first four. She does not know what the thermometer will read when you hand it over. But she can
# work out what her cups will *do* to it: "whatever it reads, I will keep an eighth of that, and add
# 28.75".
#
# The trick is to stop thinking about states and to think about steps. A step is a function,
# $h \mapsto a h + b$, and the pair $(a, b)$ describes it completely. Do one step and then another:
#
# $$
# a_2 (a_1 h + b_1) + b_2 = {\color{#d98e00} (a_2 a_1)} \, h + {\color{#009e73} (a_2 b_1 + b_2)}
# $$
#
# The result is a step again. However long a stretch of the sequence is, two numbers sum it up.

# %% tags=["hide-input"]
source("scans/blelloch.py", "combine")

# %% [markdown]
# Combining steps is composing functions, so it is **associative**: for three steps in a row, it
# makes no difference whether you first join the left two or the right two. Either way you get
# $(a_3 a_2 a_1,\; a_3 a_2 b_1 + a_3 b_2 + b_3)$. We may put the brackets where we like, although we
# may never change the order. The step $(1, 0)$, a skipped cup, changes nothing, which makes it the
# right padding for awkward lengths.
#
# ## Doubling
#
# Here is the simplest way to use that freedom, known as the Hillis-Steele scan. Every position
# combines with its left neighbour, and now covers two steps. Then it combines with the position two
# to its left, and covers four. After $\log_2 L$ rounds every position reaches back to the start,
# and its $b$ is the state.

# %%
from mamba_kernels.scans.blelloch import blelloch_scan, combine
from mamba_kernels.scans.sequential import sequential_scan

zero = torch.zeros(())  # the state before the first cup


def hillis_steele(a, b):
    reach = 1
    while reach < len(a):
        new_a, new_b = combine((a[:-reach], b[:-reach]), (a[reach:], b[reach:]))
        a, b = torch.cat([a[:reach], new_a]), torch.cat([b[:reach], new_b])
        reach *= 2
    return b


check("three rounds of doubling give the eight readings", hillis_steele(gates, tokens), readings)

# %% [markdown]
# We judge a parallel algorithm by two counts. Its **depth** is the number of rounds, which is the
# time that it would take with unlimited processors. Its **work** is the number of combines, which
# is the time with one. The loop has depth $L$ and work $L$. Doubling has depth $\log_2 L$, but work
# near $L \log_2 L$. Step through both. The figure's third choice gets most of the good of each, and
# we come to it next.

# %% tags=["hide-input"]
algorithms = {
    "loop": partial(sequential_scan, h0=zero),
    "Hillis-Steele": hillis_steele,
    "Blelloch": partial(blelloch_scan, h0=zero),
}
traces = [trace.trace(algorithm, 32) for algorithm in algorithms.values()]
depth, work = [merges[-1].round for merges in traces], [len(merges) for merges in traces]
holds("Blelloch lies between", depth[1] < depth[2] < depth[0] and work[0] < work[2] < work[1])
figure(
    scans.rounds(algorithms),
    caption="Thirty-two steps, traced from the three functions on these pages. Each mark below the "
    "top row is one combine, and a row can happen all at once. The loop is lean and "
    "long, Hillis-Steele is short and crowded, and Blelloch gathers up a tree and then "
    "fans out.",
    alt="A wiring diagram of the chosen scan, revealed round by round with a slider, with "
    "counters for depth and work.",
)

# %% [markdown]
# ## Up the tree, and down again
#
# Guy Blelloch's scan (*Prefix Sums and Their Applications*, 1990) makes two sweeps. The
# **up-sweep** combines neighbours in pairs, then the pairs in pairs, until one step stands for the
# whole sequence. It keeps every level.
#
# The **down-sweep** finds the state that *enters* each of those stretches. The whole sequence is
# entered by the initial state. A left half is entered by the same state as its parent. A right half
# is entered by that state pushed through the left half, whose summary we kept for just this
# purpose. At the leaves we have $h_{t-1}$ for every $t$, and one ordinary step finishes the job.

# %% tags=["hide-input"]
friend = [gates[4:].prod(), *scan(gates[4:], tokens[4:])]
holds(
    "your friend's sums", torch.stack(friend).allclose(torch.tensor([1 / 8, 15, 15, 37.5, 28.75]))
)
figure(
    scans.sweeps(gates, tokens),
    caption="The eight cups in Blelloch's tree; each row is one tensor in memory. Your friend's "
    "summary is (⅛, 28.75). In the down-sweep a blue arrow copies a state, and an "
    "orange one applies a step: the right half is entered by 0 × 1/16 + 10 = 10.",
    alt="Four rows of gate and token pairs merge from eight boxes to one. Five rows of "
    "states split from one box to eight, ending in the readings 20, 40, 40, 10, 20, 20, "
    "40, 30.",
)

# %% tags=["hide-input"]
source("scans/blelloch.py", "up_sweep", "down_sweep", "blelloch_scan")

# %% [markdown]
# Each sweep does $L/2 + L/4 + \dots$ combines, which is less than $L$. With the last step that
# makes under $3L$ of work, at a depth of about $2 \log_2 L$. A million steps take some forty
# rounds.

# %%
check("the tree gives the eight readings", blelloch_scan(gates, tokens, h0=zero), readings)

out = selective_scan(**sample, delta_softplus=True, method="blelloch")
check("and the selective scan, at a length that is no power of two", out, truth)

# %% tags=["hide-input"]
table.add("tree")

# %% [markdown] tags=["aside"]
# **Why is a tree scan in plain PyTorch or JAX often slower than a loop?**
#
# It was not in our table, but it often is. Depth matters only if processors are idle. Our layer has
# $8 \times 1536 \times 16$, nearly 200,000, independent recurrences, so each turn of the loop
# already gives the whole GPU something to do. The tree then brings up to three times the work.
# Worse, every level is a new tensor, written out to memory and read back at every other element. So
# the tree loses wherever a turn of the loop is cheap to start, as it is on a CPU or in compiled
# code. A Python loop that drives a GPU has a cost of its own, and we will [weigh the
# two](#testing-the-model) soon.

# %% [markdown] tags=["exercise"]
# One of these is not associative, and would give wrong answers in a tree. Which?
#
# 1. `max(x, y)`
# 2. `y if y != 0 else x`, the latest value that is not zero
# 3. `0.5 * x + y`, a moving average

# %% [markdown] tags=["answer"]
# The third, although it is our own recurrence with $a = 1/2$. Bracketed from the left, three values
# give $x/4 + y/2 + z$; from the right, $x/2 + y/2 + z$. The right-hand operand may stand for many
# steps, and one number cannot say how many. That is why the gates must travel with the tokens, even
# when they are constant.

# %% tags=["answer"]
operations = {
    "max": max,
    "latest": lambda x, y: y if y != 0 else x,
    "average": lambda x, y: 0.5 * x + y,
}
for name, f in operations.items():
    print(f"{name:8} (8, 4), 0 -> {f(f(8, 4), 0)}    8, (4, 0) -> {f(8, f(4, 0))}")

# %% [markdown] tags=["remember"]
# Steps compose: $(a_1, b_1)$ and then $(a_2, b_2)$ is $(a_2 a_1,\; a_2 b_1 + b_2)$. So any stretch
# can be summarised without knowing the state that enters it. Every parallel scan rests on this.
# ([Code](kernels/mamba_kernels/scans/blelloch.py#blelloch_scan),
# [test](tests/scans/test_scan.py#test_blelloch_sweeps_a_running_sum).)

# %% [markdown] page="heinsen" nav="Log space (Heinsen)"
# # Log space
#
# *PyTorch already has a fast parallel scan, called `cumsum`. Can we not just use that?*
#
# We can, and it is worth seeing how it goes wrong, three times over. Let $P_t = a_0 a_1 \cdots a_t$
# be the running product of the gates. The weight of token $s$ in state $t$ is then $P_t / P_s$, and
# $P_t$ comes out of the sum:
#
# $$
# {\color{#2589cc} h_t} = {\color{#d98e00} P_t} \sum_{s \le t}
# \frac{{\color{#009e73} b_s}}{{\color{#d98e00} P_s}}
# $$
#
# That is one cumulative product and one cumulative sum. We try it on the cups, and then on a long
# sequence with Mamba's sixteen rates of decay.


# %%
def by_ratio(a, b):
    P = a.cumprod(-1)
    return P * (b / P).cumsum(-1)


check("the ratio gives the eight readings", by_ratio(gates, tokens), readings)

torch.manual_seed(0)
long_dips = 0.1 * torch.rand(16_384)
long_a = torch.exp(-torch.arange(1.0, 17)[:, None] * long_dips)  # (16 states, 16,384 steps)
long_b = long_dips * torch.randn(16, 16_384)
long_h = scan(long_a.double(), long_b.double(), method="sequential")
print(f"finite on the long sequence: {by_ratio(long_a, long_b).isfinite().float().mean():.0%}")

# %% [markdown]
# ## First failure: the product vanishes
#
# Gates are below 1, so their product falls exponentially. The states are ordinary numbers, but we
# compute each as something tiny times something huge, and fp32 ends near $10^{38}$.

# %% tags=["hide-input"]
overflow = (1 / long_a[-1].cumprod(0)).isinf().nonzero()[0].item()
figure(
    rounding.underflow(long_a[-1, :256]),
    caption="The running product of the fastest state's gates. It takes only "
    f"{overflow} steps to leave fp32's range. From then on the formula gives infinity, and "
    "soon zero times infinity.",
    alt="A line falls steadily on a logarithmic axis, crosses the limit of fp32 and stops, "
    "while the true product continues down.",
)

# %% [markdown]
# Numbers that are too small to store have logarithms that are easy to store. Write
# $a^*_t = \log P_t$, which is the cumulative sum of $\log a$, and take the logarithm of the whole
# formula:
#
# $$
# \log h_t = a^*_t + \log \sum_{s \le t} \exp(\log b_s - a^*_s)
# $$
#
# The second term is `torch.logcumsumexp`, which never forms the huge exponentials. This is [Franz
# Heinsen's scan](https://arxiv.org/abs/2311.06281), and it is two lines long.


# %%
def in_logs(a, b):
    a_star = a.log().cumsum(-1)
    return (a_star + (b.log() - a_star).logcumsumexp(-1)).exp()


check("logarithms give the eight readings", in_logs(gates, tokens), readings)
print("a cup below freezing:", in_logs(gates, tokens - 25 * (torch.arange(8) == 4)))
print("a gate of zero:      ", in_logs(gates * (torch.arange(8) != 4), tokens))

# %% [markdown]
# ## Second failure: signs and zeros
#
# A negative token has no real logarithm, and half of Mamba's tokens are negative. Heinsen takes
# complex logarithms. We use the fact that the scan is linear in $b$: scan the positive and the
# negative parts separately, and subtract. A zero gate puts $-\infty$ into $a^*$, and then
# $\infty - \infty$ into everything after it. But a zero gate only means "forget everything", so we
# restart the sum there. (Mamba's gates are never negative. For those that are, the package tracks
# the signs separately.)

# %% tags=["hide-input"]
source("scans/heinsen.py", "log_space_scan", "signed_scan")

# %%
a, b = torch.tensor([0.5, 0, -0.5, 0.5]), torch.tensor([1.0, 2, 0, -1])
check("zeros and signs are mended", scan(a, b, method="heinsen"), [1, 2, -1, -1.5])

in_log_space = scan(long_a, long_b, method="heinsen")
print(f"error on the long sequence: {relative_error(in_log_space, long_h):.0e}")

# %% [markdown]
# ## Third failure: the digits cancel
#
# No NaNs now, but a loop would be far more accurate than that. This failure is the dangerous one,
# because it is silent. The formula subtracts $a^*$ and adds it back, and $a^*$ grows without limit:
# by the end of our sequence the fastest state's has reached −{{ -long_a[-1].log().sum():,.0f }}. Of
# fp32's seven digits, five now lie before the decimal point. An error of $\varepsilon$ in a
# logarithm is a *relative* error of $\varepsilon$ in the state, so we should expect
#
# $$
# \text{relative error} \lesssim 10^{-7} \, |a^*_t|
# $$
#
# which grows in proportion to the length. The cure is to keep $a^*$ small. Work on 32 steps at a
# time, and hand the last state of each piece to the next.


# %%
def in_pieces(a, b, piece=32):
    h, states = None, []
    for some_a, some_b in zip(a.split(piece, -1), b.split(piece, -1), strict=True):
        states.append(scan(some_a, some_b, initial_state=h, method="heinsen"))
        h = states[-1][..., -1]
    return torch.cat(states, dim=-1)


mended = in_pieces(long_a, long_b)
check("in short pieces, log space stays accurate", mended, long_h)

# %% tags=["hide-input"]
attempts = {
    "ratio of products": by_ratio(long_a, long_b),
    "log space": in_log_space,
    "log space, 32 steps at a time": mended,
    "loop": scan(long_a, long_b, method="sequential"),
}
errors = pd.DataFrame(
    {name: relative_error(h[:, t : 2 * t], long_h[:, t : 2 * t]) for name, h in attempts.items()}
    for t in (2**power for power in range(5, 14))
).rename(index=lambda i: 2 ** (i + 6))
holds("the ratio is accurate until it dies", errors["ratio of products"].dropna() < 1e-5)
holds("log space loses a digit for each tenfold step", 0.8 < slope(errors["log space"]) < 1.2)
holds("in pieces it is level", abs(slope(errors["log space, 32 steps at a time"])) < 0.1)
figure(
    rounding.errors_along(attempts, long_h),
    caption="Three attempts on the long sequence, beside the loop. The ratio is accurate until "
    "it dies. Log space loses a digit for each tenfold step along the sequence, as "
    "predicted. In pieces, its error stays level.",
    alt="Relative error against position, on logarithmic axes. One line stops early, one "
    "climbs steadily and two stay flat.",
)

# %% [markdown]
# The same holds for the whole selective scan on a GPU. At 16,384 steps in fp32, log space is off by
# {{ results.error("heinsen"):.0e }}, and the loop by {{ results.error("sequential"):.0e }}.

# %% tags=["hide-input"]
chart = charts.error_by_length()
with_states = ["out", "du", "ddelta", "dA", "dB", "dC", "dz", "ddelta_bias"]
shows(
    chart,
    "log space ends a hundred times worse than any other",
    lambda e: e["log space"].iloc[-1] > 100 * e.drop(columns="log space").max(axis=None),
    "error",
    where={"dtype": ["fp32"], "quantity": with_states},
)
for quantity, (least, most) in {"out": (1, 1.1), "dA": (100, math.inf)}.items():
    shows(
        chart,
        f"log space ends between {least} and {most} times the tree",
        lambda e, a=least, b=most: a <= e["log space"].iloc[-1] / e["tree"].iloc[-1] < b,
        "error",
        where={"dtype": ["bf16"], "quantity": [quantity]},
    )
figure(
    chart,
    caption="Error against a float64 scan, with some methods that are still to come. dA is the "
    "gradient of A, and so on. In fp32, log space climbs far above the rest, in everything but "
    "dD, which needs no states. In bf16, rounding the output to eight bits hides that. But "
    "choose dA, which stays in fp32, and there it is again.",
    alt="Relative error against sequence length for each scan method, with a control for "
    "the data type.",
)

# %% [markdown]
# It is not even quick, with all those logarithms and a scan for each sign.

# %% tags=["hide-input"]
holds("log space is slower than the tree", timings.gain("log space", "tree") < 1)
table.add("log space")

# %% [markdown] tags=["aside"]
# **Is log space safe to train with?**
#
# In fp32, on short sequences or in pieces, yes. Never keep $a^*$ itself in half precision. And
# beware of autograd: the slope of $\log b$ is infinite at $b = 0$, so differentiating `in_logs`
# gives NaN at every skipped cup, though the forward pass looked fine. Our `scan` avoids that by
# taking its gradient with [a second scan](#backward-is-a-reversed-scan).

# %% [markdown] tags=["exercise"]
# Give `by_ratio` gates of 1/2 and tokens of 1, so that every true state lies between 1 and 2. fp32
# overflows at $2^{128}$, and its smallest positive number is $2^{-149}$. Predict the step of the
# first infinity, and of the first NaN.

# %% [markdown] tags=["answer"]
# Here $P_t = 2^{-(t+1)}$, so the sum of $b/P$ is just under $2^{t+2}$, and rounds to infinity at
# $t = 126$. At $t = 149$ the product rounds to zero, and zero times infinity is NaN.

# %% tags=["answer"]
h = by_ratio(torch.full((200,), 0.5), torch.ones(200))
firsts = [h.isinf().nonzero()[0], h.isnan().nonzero()[0]]
check("the first inf is at step 126, and the first NaN at 149", torch.cat(firsts), [126, 149])

# %% [markdown] tags=["remember"]
# Dividing by a product of gates overflows, and subtracting its logarithm cancels. The loop and the
# tree only ever *multiply* by gates, so a product that vanishes does them no harm.
# ([Code](kernels/mamba_kernels/scans/heinsen.py#signed_scan),
# [test](tests/scans/test_scan.py#test_zeros_and_signs).)

# %% [markdown] page="chunks"
# # Chunks and carries
#
# *Cutting the sequence into pieces mended log space. But the pieces ran one after another. Must
# they?*
#
# No: your friend with the last four cups has already shown the way. Give each **chunk** of the
# sequence to a different worker, and go in three stages.
#
# 1. **Summarise.** Every worker loops over her own chunk, starting from zero. She also notes the
#    product of its gates.
# 2. **Scan the summaries.** Each chunk is now a single step, so a short scan finds the true state
#    between each chunk and the next. That state is called the **carry**.
# 3. **Finish.** Every worker adds what is left of her carry at each of her steps.
#
# The last stage is right because the recurrence is linear. In a chunk that starts at step $s$,
#
# $$
# {\color{#2589cc} h_t} = \underbrace{{\color{#d98e00} a_t \cdots a_s}}_{\text{kept}} \;
# \underbrace{{\color{#2589cc} h_{s-1}}}_{\text{carry}} +
# \underbrace{{\color{#2589cc} h^{0}_t}}_{\text{from zero}}
# $$

# %% tags=["hide-input"]
figure(
    scans.chunks(gates, tokens, chunk=4),
    caption="The cups in two chunks. The second starts from zero and gets 15, 15, 37.5 and "
    "28.75, all too low. Then the carry of 10 arrives, shrunk by ½, ½, ¼ and ⅛, and "
    "puts each one right.",
    alt="Two chunks of four steps are scanned from zero and summarised. The first chunk's "
    "last state, 10, is carried to all four steps of the second.",
)

# %% tags=["hide-input"]
source("scans/chunked.py", "chunked_scan")

# %%
from mamba_kernels.scans.chunked import chunked_scan

check("two chunks give the eight readings", chunked_scan(gates, tokens, zero, chunk=4), readings)
check("and chunks lose no digits", scan(long_a, long_b, method="chunked"), long_h)

# %% [markdown]
# The chunk's length is a dial between the methods that we know. One chunk is the loop. Chunks of
# two, with the summaries scanned in chunks of two, and so on, make a tree. And each stage may use
# whichever algorithm suits it.
#
# Chunks have a second use. `selective_scan(..., method="chunked")` makes the gates and tokens for
# one stretch of the sequence at a time, and passes on only the carry. That cures the size.

# %% tags=["hide-input"]
holds("chunks cure the size", timings.megabytes("chunks") < timings.megabytes("loop") / 10)
table.add("chunks")

# %% [markdown]
# ## A GPU is chunks within chunks
#
# That freedom matters because a GPU is not a flat crowd of processors. It is teams within teams,
# and the larger the team, the more it costs to talk.
#
# - A **thread** runs one stream of instructions. Its variables live in **registers**, the fastest
#   storage there is, and it has up to 255 of them.
# - A **warp** is 32 threads that execute each instruction together. They can pass values from
#   register to register, in an instruction called a **shuffle**.
# - A **block** is a few warps on one of the chip's hundred or so processors. They have a small
#   scratchpad, **shared memory**, and must wait for one another to use it safely.
# - The **grid** is all the blocks. They run in no promised order, and can meet only in the GPU's
#   main memory.

# %% tags=["hide-input"]
figure(
    hardware.hierarchy(),
    caption="A scan on a GPU is the chunked scan, nested. Each row is one blue cell of the row "
    "below, and passes just one pair (a, b) down to it.",
    alt="Four rows: a thread holds a few steps, a warp 32 threads, a block a few warps and "
    "the grid many blocks.",
)

# %% [markdown]
# Each level gets the algorithm that suits it. A thread works alone, so it loops, which is the least
# work. A warp's 32 threads all execute every instruction whether they are needed or not, so
# Hillis-Steele's extra work is free, and five rounds of shuffles scan their summaries.
#
# Between blocks, talk is so dear that we would rather have none. Call one channel of one sequence a
# **row**. If there are plenty of rows, one block can take some of them and walk their whole length,
# chunk after chunk, with the carry in its registers. There is then no first or second stage, since
# the carry is always known in time. This is how our kernels will normally work.

# %% [markdown] tags=["exercise"]
# A stream arrives in two parts: three cups now, and five tomorrow. What is the least that you must
# keep overnight to get the same readings? Do it with `scan`, and then with `selective_scan`, which
# takes `initial_state` and `return_last_state`.

# %% [markdown] tags=["answer"]
# Only the carry: one number for the thermometer, and $N$ for each channel of a layer. This is how a
# model can read a document that is too long for memory.

# %% tags=["answer"]
today = scan(gates[:3], tokens[:3])
tomorrow = scan(gates[3:], tokens[3:], initial_state=today[-1])
check("the thermometer resumes", torch.cat([today, tomorrow]), readings)


def part(steps):
    return {name: x[..., steps] if x.ndim == 3 else x for name, x in sample.items()}


today, carry = selective_scan(**part(slice(20)), delta_softplus=True, return_last_state=True)
tomorrow = selective_scan(**part(slice(20, None)), delta_softplus=True, initial_state=carry)
check("and so does the layer", torch.cat([today, tomorrow], dim=-1), truth)

# %% [markdown] tags=["exercise"]
# With loops in both of the first two stages, which chunk length gives the least depth for
# $L = 2^{20}$?

# %% [markdown] tags=["answer"]
# Chunks of $c$ steps take $c + L/c$ turns, which is least at $c = \sqrt{L} = 1024$. That makes
# 2,048 turns in place of a million. Keep this sum in mind: it comes back, as memory, in the
# backward pass.

# %% [markdown] tags=["remember"]
# Summarise, scan the summaries, finish. All that one chunk needs from the past is the carry.
# ([Code](kernels/mamba_kernels/scans/chunked.py#chunked_scan),
# [test](tests/scans/test_scan.py#test_any_chunk_length).)

# %% [markdown] page="costs"
# # Where the time goes
#
# *We have four correct scans. Why is none of them fast?*
#
# A GPU is a chip with a large memory beside it. The chip can compute only on what it has fetched,
# and it holds very little. A **kernel** is one function run on the chip: it reads tensors from
# memory, computes, and writes tensors back. Every PyTorch operation is at least one kernel, so the
# result of every `*`, `+` and `exp` makes that trip, even if the next line wants it straight back.
#
# We can watch this happen. [`tally`](figures/diagrams/tally.py#tally) counts the kernels that some
# code launches, and adds up what each reads and writes. One step of our recurrence has three
# tensors to read and one to write, but PyTorch moves six, because the product goes out to memory
# and comes back.

# %%
from figures.diagrams import tally

a, b, h = torch.rand(3, 1000)
kernels, moved = tally.tally(lambda: a * h + b)
check("a * h + b is two kernels, which move six tensors", [kernels, moved / h.nbytes], [2, 6])

# %% [markdown]
# Writing several operations as one kernel, so that what passes between them stays on the chip, is
# called **fusion**.

# %% tags=["hide-input"]
figure(
    memory.traffic(),
    caption="Even a tidy unfused scan, with one kernel for each stage, makes six trips with a "
    "tensor 32 times the size of u. The fused kernel does the same arithmetic, and "
    "makes none.",
    alt="Above, three kernels exchange thick arrows for gates, tokens and states with "
    "memory. Below, one kernel has a thin arrow in and a thin arrow out.",
)

# %% [markdown]
# ## Two speed limits
#
# We measured two things about our {{ timings.card() }}, with the simplest kernels that we could
# write. It moves **{{ timings.bytes_a_second() / 1e12:.1f }} trillion bytes a second** to or from
# memory. And it computes **{{ timings.exponentials_a_second() / 1e12:.1f }} trillion exponentials a
# second**. Exponentials have their own units on the chip, which are far fewer than those that
# multiply and add, so they are the arithmetic to count.
#
# The chip can fetch and compute at the same time. A kernel therefore takes at least as long as the
# slower of the two, and we call that its **floor**:
#
# $$
# \text{time} \ge \max\left( \frac{\text{bytes}}{\text{bytes/s}},\;
# \frac{\text{exponentials}}{\text{exponentials/s}} \right)
# $$
#
# Now count, for one element of `u`. Any method must read `u`, `delta` and `z` and write `out`: 8
# bytes in bf16. $B$ and $C$ are shared by all the channels, so they hardly matter. Any method must
# compute $N$ gates, an exponential each. An unfused one also makes six trips with $N$ numbers of
# four bytes.


# %%
from figures.ladder import timings


def count(batch, dim, L, N):
    elements = batch * dim * L
    fused_bytes = 2 * (4 * elements + 2 * batch * N * L)  # u, delta, z and out; B and C
    unfused_bytes = fused_bytes + 6 * 4 * N * elements  # a, b and h, each written and read
    return unfused_bytes, fused_bytes, N * elements


unfused_bytes, fused_bytes, exponentials = count(**LAYER)
unfused_ms = 1000 * unfused_bytes / timings.bytes_a_second()
bytes_ms = 1000 * fused_bytes / timings.bytes_a_second()
exponentials_ms = 1000 * exponentials / timings.exponentials_a_second()
floor_ms = max(bytes_ms, exponentials_ms)

# %% tags=["hide"]
holds("exponentials set the floor", exponentials_ms > bytes_ms)
holds("the table has the same floor", math.isclose(floor_ms, timings.ms("floor")))
storing_ms = 1000 * 2 * 4 * math.prod(LAYER.values()) / timings.bytes_a_second()
trail_mb = 4 * math.prod(LAYER.values()) / 8 / 1e6  # with a state for every 8 steps

# %% [markdown] tags=["exercise"]
# Before you look below: at $N = 16$, by what factor does fusion cut the bytes? Will it cut the time
# by the same factor?

# %% [markdown] tags=["answer"]
# From $8 + 24 \times 16 = 392$ bytes an element to 8, a factor of 49. But the time falls only until
# it meets the other limit. For our layer the fused bytes take {{ bytes_ms:.3f }} ms and the
# exponentials {{ exponentials_ms:.3f }} ms, so the most that fusion can gain over a perfect unfused
# scan is a factor of {{ unfused_ms / floor_ms:.0f }}.

# %% tags=["hide-input"]
for dim in (256, 5120):  # The sliders' ends. Batch and L are factors of all three counts.
    for N in (1, 64):
        _, moved, needed = count(1, dim, 512, N)
        waits = moved / timings.bytes_a_second() > needed / timings.exponentials_a_second()
        holds("only few states wait for memory", waits == (N == 1))
figure(
    memory.calculator(count, timings.bytes_a_second(), timings.exponentials_a_second()),
    caption="The function above, with sliders. Batch, dim and L scale all three costs alike, so "
    "the axis moves and the bars do not. Only N changes the story: with few states the fused "
    "kernel waits for memory, and with many it waits for exponentials.",
    alt="Three bars show the time for unfused bytes, fused bytes and exponentials, with "
    "sliders for batch, dim, L and N.",
)

# %% [markdown]
# The paper's argument for fusion is that it divides the bytes by a factor of order $N$. It does so
# well that bytes stop being the limit. For our layer the floor is **{{ floor_ms:.2f }} ms**, and it
# is set by the exponentials. Remember that number: it is what we are chasing.
#
# ## Testing the model
#
# Does such crude counting predict anything? Our PyTorch scans are far from the tidy six trips,
# since each little operation makes its own. So we tally the whole of our layer, on tensors that
# have shapes but no data. Dividing by the speed of memory gives a prediction, which we set beside a
# measurement of the whole call, Python included.


# %%
def predict(name, method):
    kernels, moved = tally.tally_method(method, **LAYER)
    return {
        "kernels": kernels,
        "GB moved": moved / 1e9,
        "predicted ms": 1000 * moved / timings.bytes_a_second(),
        "measured ms": timings.ms(name),
    }


loop_cost, tree_cost = predict("loop", "sequential"), predict("tree", "blelloch")
pd.DataFrame({"loop": loop_cost, "tree": tree_cost}).round(1)

# %% tags=["hide"]
holds("the tree moves more bytes", tree_cost["GB moved"] > loop_cost["GB moved"])
holds("the tree wins", timings.gain("tree", "loop") > 1)

# %% [markdown]
# The tree moves {{ tree_cost["GB moved"] / loop_cost["GB moved"]:.1f }} times as many bytes as the
# loop, and takes {{ tree_cost["measured ms"] / tree_cost["predicted ms"]:.1f }} times its
# prediction. Part of that gap is its **stride**, the distance between the numbers that it reads.
# Memory is delivered in runs of 32 bytes or more, so reading every other number costs as much as
# reading them all.
#
# The loop takes {{ loop_cost["measured ms"] / loop_cost["predicted ms"]:.0f }} times its
# prediction, and shows a third cost. Python needs microseconds to launch a kernel, however small.
# The loop launches {{ loop_cost["kernels"]:,.0f }}
# kernels, and its time comes to {{ 1000 * loop_cost["measured ms"] / loop_cost["kernels"]:.0f }} µs
# for each. It also reads one number from each row at a time, which is the worst stride of all. So
# here the tree wins after all, in spite of its bytes.
#
# Even the faster of the two takes {{ timings.ms("tree") / floor_ms:.0f }} times as long as
# the floor. No choice of scan algorithm will close that gap, because the time is not going on the
# scan. It is going on trips and launches. From now on the floor stands at the foot of our table,
# with the memory that the results themselves take.

# %% tags=["hide-input"]
table.add("floor")

# %% [markdown] tags=["exercise"]
# At what $N$ do the two limits of the fused kernel meet? What does that say about a model with
# fewer states than that?

# %% [markdown] tags=["answer"]
# When $N$ exponentials take as long as 8 bytes: on our card, at $N \approx$
# {{ 8 * timings.exponentials_a_second() / timings.bytes_a_second():.0f }}. Below that, an ideal
# kernel is waiting for memory anyway, and more states would cost it nothing.

# %% [markdown] tags=["remember"]
# Count bytes, exponentials and launches before you time anything. Unfused, the scan is bound by
# bytes. Fused, at $N = 16$, it is bound by exponentials. ([How the two limits are
# measured](figures/measure/floors.py#cases), [all the benchmarks](site/pages/benchmarks.md).)

# %% [markdown] page="triton"
# # Triton from nothing
#
# *PyTorch will not keep our tensors on the chip. How do we write a kernel that does?*
#
# **Triton** compiles a Python function into a GPU kernel. Inside it you work on small arrays,
# called **tiles**, much as in PyTorch, and the compiler deals their elements out to threads. Three
# things are new.
#
# - Many copies of your function run at once. Each is a **program**, which is Triton's word for a
#   block, and it asks `tl.program_id` which part of the job is its own.
# - A tensor arrives as a **pointer**, the address of its first element, with no shape. You work out
#   the addresses that you want, and `tl.load` and `tl.store` them. These are the only trips to
#   memory, and everything between them is fused.
# - A tile's sizes are powers of two, fixed when the kernel is compiled. A **mask** switches off the
#   positions that hang over the end of the data.
#
# Inside a kernel you may call only `tl`, never `torch`. Most names are the same: `tl.exp`,
# `tl.log`, `tl.sigmoid`, `tl.where`, `tl.zeros`. But `dim` is spelled `axis`, `keepdim` is
# `keep_dims`, and `tl.arange` takes two constant ends. And a tile cannot be indexed, as in `x[-1]`,
# because its elements are scattered over threads.
#
# We will climb to Mamba by a ladder of eight small kernels. They run on your GPU if you have one,
# and if not, on the CPU in Triton's interpreter. Edit them and break them. A kernel that strays
# outside its tensors can crash Python, so we launch ours through `guarded`, which watches every
# load and store, and says what went wrong. Under it, even `print` works as usual.

# %%
from figures.notebook import NO_TRITON, have_triton
from figures.puzzles.checker import attempt, solution
from figures.puzzles.guard import guarded

try:
    import triton
    import triton.language as tl
except ImportError:  # On a Mac, say. The cells that need Triton will say so.
    triton = tl = NO_TRITON

# %% [markdown]
# ## Rung 1: a running sum
#
# With every gate equal to 1, a scan is a running sum. Each program takes one row. The rows lie end
# to end in memory, so step `t` of a row is `row * L + t` elements from the start.


# %% tags=["needs-triton"]
@triton.jit
def running_sum(b_ptr, h_ptr, L, STEPS: tl.constexpr):
    t = tl.arange(0, STEPS)  # a tile: 0, 1, ..., STEPS - 1
    at = tl.program_id(0) * L + t
    b = tl.load(b_ptr + at, mask=t < L, other=0.0)  # memory -> chip
    h = tl.cumsum(b, axis=0)
    tl.store(h_ptr + at, h, mask=t < L)  # chip -> memory


if have_triton():
    b = torch.randn(3, 20, device=DEVICE)
    h = torch.empty_like(b)
    guarded(running_sum)[(3,)](b, h, L=20, STEPS=32)  # unguarded, it is running_sum[(3,)](...)
    check("rung 1 is cumsum", h, b.cumsum(-1))

# %% tags=["hide-input"]
figure(
    pointers.masked_load(),
    caption="Program 1 of three, with L = 5 and a tile of 8 steps. Memory is one long strip. "
    "The tile's last three addresses belong to the next row, so the mask switches them off.",
    alt="A strip of fifteen numbered places in three rows of five. Eight arrows lead from places "
    "5 to 12 into a tile, and the last three are masked and load zero.",
)

# %% [markdown]
# Adding a tile to a pointer gives a tile of addresses, which one `tl.load` fetches. Masked
# positions get the value `other`. Take the masks away, and see: the last twelve positions of
# each program's tile trample on the next row, or on whatever lies beyond the tensor.
#
# The square brackets hold the grid: how many programs to start. A kernel returns nothing, so we
# hand it a tensor to fill. `tl.constexpr` marks a value that is baked in at compile time, and each
# new value compiles a new kernel.

# %% [markdown] tags=["exercise"]
# **Puzzle 1: the drive.** Your turn to write. Multiply `delta` by `u`, two vectors of length `L`.
# This time the programs share one row: program 0 takes the first `STEPS` positions, program 1 the
# next, and the last one hangs over the end. Replace each `...` and run the cell. `attempt` tries
# several sizes, and shows what you read or wrote wrongly. A mistake cannot crash anything.
# `solution("drive")` shows our answer.


# %% tags=["needs-triton"]
@triton.jit
def my_drive(delta_ptr, u_ptr, drive_ptr, L, STEPS: tl.constexpr):
    # delta, u, drive: (L,). One program for each STEPS positions.
    t = ...  # this program's positions
    ...  # load, multiply, store


attempt("drive", my_drive)

# %% tags=["answer", "hide-input"]
solution("drive")

# %% [markdown] tags=["exercise"]
# **Puzzle 2: strides.** A tensor's rows need not lie end to end. `B[n, t]` is
# `n * stride_n + t * stride_t` elements from the start, where the two **strides** are `B.stride()`.
# Copy any such `B` into a contiguous `B.T`: store the tile as it is, and let the addresses do the
# transposing. A column of indices and a row of indices broadcast into a 2-D tile, as in PyTorch.
# Yours overhangs on both axes: join two masks, as in `(n < N) & (t < L)`.


# %% tags=["needs-triton"]
@triton.jit
def my_time_major(
    B_ptr, out_ptr, N, L, stride_n, stride_t, STATES: tl.constexpr, STEPS: tl.constexpr
):
    # B: (N, L), strided. out: (L, N). One program for each STEPS steps.
    n = tl.arange(0, STATES)[:, None]  # a column; STATES is N rounded up to a power of two
    t = ...  # a row of this program's steps, (1, STEPS)
    ...  # load, store


attempt("time_major", my_time_major)

# %% tags=["answer", "hide-input"]
solution("time_major")

# %% [markdown]
# ## Rung 2: gates
#
# `tl.cumsum` is a special case of `tl.associative_scan`, which scans with any associative function
# that you give it. We give it Blelloch's `combine`, here called `then`. From that one line, the
# compiler builds the whole nest of [the chunks chapter](#a-gpu-is-chunks-within-chunks): a loop in
# each thread, shuffles in each warp, and shared memory between warps.


# %% tags=["needs-triton"]
@triton.jit
def then(a1, b1, a2, b2):
    return a2 * a1, a2 * b1 + b2


@triton.jit
def gated_scan(a_ptr, b_ptr, h_ptr, L, STEPS: tl.constexpr):
    t = tl.arange(0, STEPS)
    at = tl.program_id(0) * L + t
    a = tl.load(a_ptr + at, mask=t < L, other=1.0)  # pad with a skipped cup, (1, 0)
    b = tl.load(b_ptr + at, mask=t < L, other=0.0)
    _, h = tl.associative_scan((a, b), axis=0, combine_fn=then)
    tl.store(h_ptr + at, h, mask=t < L)


if have_triton():
    h = torch.empty(8, device=DEVICE)
    guarded(gated_scan)[(1,)](gates.to(DEVICE), tokens.to(DEVICE), h, L=8, STEPS=32)
    check("rung 2 gives the eight readings", h, readings)

# %% [markdown] tags=["aside"]
# **Why did early Triton scans pack two floats into one 64-bit integer?**
#
# Before Triton 3.0, `associative_scan` took a single tensor, and our step is a pair. So people
# [glued the bits of $a$ and $b$ together](https://github.com/triton-lang/triton/issues/2359), and
# prised them apart inside the combine. [Scans over
# tuples](https://github.com/triton-lang/triton/pull/2947) made that unnecessary.

# %% [markdown] tags=["exercise"]
# **Puzzle 3: a clock.** How long has the thermometer been in the water? Store the running sum of
# each row of `delta`, and the row's total. A row may now be longer than a tile, so walk along it,
# and carry what you have summed so far. `tl.sum(x, axis=0)` makes a tile into a scalar, and a
# scalar is stored at one address, with no mask.


# %% tags=["needs-triton"]
@triton.jit
def my_elapsed(delta_ptr, elapsed_ptr, total_ptr, L, STEPS: tl.constexpr):
    # delta, elapsed: (rows, L). total: (rows,). One program for each row.
    row = tl.program_id(0)
    carry = 0.0  # a variable must keep its shape from one turn of a loop to the next
    for start in range(0, L, STEPS):
        t = start + tl.arange(0, STEPS)
        ...  # load, store the running sum, update the carry
    ...  # store the total


attempt("elapsed", my_elapsed)

# %% tags=["answer", "hide-input"]
solution("elapsed")

# %% [markdown]
# ## Rung 3: a carry
#
# A tile lives in registers, so it cannot grow with the sequence. We walk along the row a tile at a
# time, and keep the carry in a variable. The scan returns both halves of each combined step, which
# are just the "kept" and "from zero" that we need.
#
# To get a tile's last element without indexing, we zero the others and sum. And the rungs that loop
# make `L` a constant, which tells the compiler more, at the price of compiling for each length.


# %% tags=["needs-triton"]
@triton.jit
def carried_scan(a_ptr, b_ptr, h_ptr, L: tl.constexpr, STEPS: tl.constexpr):
    carry = 0.0
    for start in range(0, L, STEPS):
        t = start + tl.arange(0, STEPS)
        at = tl.program_id(0) * L + t
        a = tl.load(a_ptr + at, mask=t < L, other=1.0)
        b = tl.load(b_ptr + at, mask=t < L, other=0.0)
        kept, from_zero = tl.associative_scan((a, b), axis=0, combine_fn=then)
        h = kept * carry + from_zero
        tl.store(h_ptr + at, h, mask=t < L)
        carry = tl.sum(tl.where(t == start + STEPS - 1, h, 0.0), axis=0)


if have_triton():
    a, b = (x[:2, :100].contiguous().to(DEVICE) for x in (long_a, long_b))
    h = torch.empty_like(b)
    guarded(carried_scan)[(2,)](a, b, h, L=100, STEPS=32)
    check("rung 3 scans 100 steps, 32 at a time", h, long_h[:2, :100])

# %% [markdown] tags=["exercise"]
# **Puzzle 4: the last state.** To go on generating after a prompt, a model needs only the state in
# which the prompt left it. Scan each row with `then`, starting from $h_{-1}$ = `h0`, and store
# $h_{L-1}$ alone. A single address loads a scalar, as in `tl.load(h0_ptr + row)`. Mind the last
# tile: its overhang now lies between your answer and the tile's end.


# %% tags=["needs-triton"]
@triton.jit
def my_last_state(a_ptr, b_ptr, h0_ptr, last_ptr, L, STEPS: tl.constexpr):
    # a, b: (rows, L). h0, last: (rows,). One program for each row.
    row = tl.program_id(0)
    carry = ...
    for start in range(0, L, STEPS):
        ...  # load, scan, update the carry
    ...  # store it


attempt("last_state", my_last_state)

# %% tags=["answer", "hide-input"]
solution("last_state")

# %% [markdown]
# This is already a useful kernel, and `scan(..., method="triton")` is [its grown-up
# form](kernels/mamba_kernels/scans/fused/kernels.py#scan_forward_kernel), which does not bake in
# `L`. Predict its speed: it reads two tensors and writes one, exactly as `a * b` does, so at best
# it should take as long as one multiplication. On {{ 8 * 1536:,d }} rows of 4,096 steps, the kernel
# reaches {{ results.first_order_share():.0% }} of that speed. The tree that seemed so costly in
# PyTorch hides behind the wait for memory.

# %% tags=["hide-input"]
chart = charts.first_order_benchmark()
shows(
    chart,
    "ours follows the multiplication",
    lambda y: (y["our kernel"] / y["a * b"]).between(0.9, 1.1),
    "speed",
    where={"pass": [FORWARD]},
)
figure(
    chart,
    caption="Here our kernel is the package's plain, or first-order, scan, beside the "
    "accelerated-scan library's. Speed is the bytes that any scan must move, over the time. "
    "Going forward, ours follows a bare multiplication up to the ceiling, the speed of memory.",
    alt="Bandwidth against sequence length for our Triton scan, three other scans and an "
    "elementwise product.",
)

# %% [markdown]
# Rungs 2 and 3 fit the socket in the selective scan, so they can join the table (rung 1 has no
# gates): rung 2 with a whole row in its tile, and rung 3 with 512 steps. Wherever a rung does only
# part of our layer, [PyTorch does the rest](figures/ladder/rows.py#_unfused). Here that still makes
# the six big trips, so neither can beat {{ unfused_ms:.1f }} ms.

# %% tags=["hide-input"]
holds("neither beats the six trips", min(timings.ms("rung 2"), timings.ms("rung 3")) > unfused_ms)
table.add("rung 3")

# %% [markdown] tags=["exercise"]
# Training often packs several documents into one row. Without changing `gated_scan`, make it start
# afresh at cup 4. Then think: what if an earlier document has produced a NaN?

# %% [markdown] tags=["answer"]
# Set that step's gate to zero. But zero times NaN is NaN, so one bad document would poison all the
# later ones. So `selective_scan` takes the boundaries, as `cu_seqlens`, and gives each document a
# scan of its own.

# %% tags=["answer", "needs-triton"]
if have_triton():
    cut = gates * (torch.arange(8) != 4)
    h = torch.empty(8, device=DEVICE)
    guarded(gated_scan)[(1,)](cut.to(DEVICE), tokens.to(DEVICE), h, L=8, STEPS=32)
    check("the last four cups start from zero", h[4:], scan(gates[4:], tokens[4:]))

# %% [markdown] tags=["remember"]
# A Triton program loads tiles, computes and stores. Whatever it does not store costs no bytes. A
# loop over tiles, with a carry, handles any length.
# ([Rung 3, grown up](kernels/mamba_kernels/scans/fused/kernels.py#scan_forward_kernel),
# [test](tests/scans/test_scan_fused.py#test_carries_between_tiles).)

# %% [markdown] page="forward" nav="The fused forward"
# # The fused forward
#
# *Rung 3 runs at the speed of memory. Why is our layer still so slow?*
#
# Because a kernel that is *given* $a$ and $b$ has to read those enormous tensors, and somebody has
# to write them first. The next three rungs make them on the chip. The two ends of that job you can
# write already. You need only know that `x[i, j, k]` of a contiguous tensor of shape `(I, J, K)`
# lies at `(i * J + j) * K + k`.

# %% [markdown] tags=["exercise"]
# **Puzzle 5: discretize.** Make one channel's gates and tokens: $a = e^{\Delta A}$ and
# $b = \Delta u B$, with $\Delta = \log(1 + e^{\text{delta} + \text{bias}})$. You have `tl.exp` and
# `tl.log`. One tile covers the row, and we ask you to store all of it, overhang included, so that
# we can see it. A step that overhangs must be a skipped cup, $(1, 0)$. Is `other=0.0` enough?


# %% tags=["needs-triton"]
@triton.jit
def my_discretize(
    u_ptr, delta_ptr, bias_ptr, A_ptr, B_ptr, a_ptr, b_ptr,
    L, N: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    # u, delta: (dim, L). bias: (dim,). A: (dim, N). B: (N, L). a, b: (dim, N, STEPS).
    channel = tl.program_id(0)
    n, t = tl.arange(0, N)[:, None], tl.arange(0, STEPS)[None, :]
    ...  # load
    step = ...  # Δ, (1, STEPS)
    ...  # store a and b


attempt("discretize", my_discretize)

# %% [markdown] tags=["answer"]
# No. A loaded 0 becomes $\operatorname{softplus}(\text{bias})$, which is positive, and the state
# would go on leaking. $\Delta$ must be zeroed *after* the softplus.

# %% tags=["answer", "hide-input"]
solution("discretize")

# %% [markdown] tags=["exercise"]
# **Puzzle 6: read out.** Given the states, compute
# $\text{out} = \bigl(\sum_n C_n h_n + D u\bigr) \, z \, \sigma(z)$. You have `tl.sigmoid`. No step
# depends on another, so the grid has a second axis, for tiles of time. `N` need not be a power of
# two. An overhanging step is never stored, but an overhanging *state* goes into your sum.


# %% tags=["needs-triton"]
@triton.jit
def my_read_out(
    h_ptr, C_ptr, D_ptr, u_ptr, z_ptr, out_ptr,
    N, L, STATES: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    # h: (dim, N, L). C: (N, L). D: (dim,). u, z, out: (dim, L).
    channel, tile = tl.program_id(0), tl.program_id(1)
    n = tl.arange(0, STATES)[:, None]  # STATES is N rounded up to a power of two
    ...  # load, sum over the states, store


attempt("read_out", my_read_out)

# %% tags=["answer", "hide-input"]
solution("read_out")

# %% [markdown]
# ## Rung 4: many states
#
# Each program takes one channel of one sequence, so the grid has two axes, and
# `tl.num_programs(0)` is `dim`. The tile gains an axis for the $N$ states, where $N$ must be a
# power of two. The program loads the small things, broadcasts them into gates and tokens, scans,
# and sums the states away again before it stores anything.


# %% tags=["needs-triton"]
@triton.jit
def tiny_mamba(
    u_ptr, delta_ptr, A_ptr, B_ptr, C_ptr, y_ptr,
    L: tl.constexpr, N: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    channel, sequence = tl.program_id(0), tl.program_id(1)
    n = tl.arange(0, N)[:, None]
    A = tl.load(A_ptr + channel * N + n)  # (N, 1)
    carry = tl.zeros((N, 1), tl.float32)
    for start in range(0, L, STEPS):
        t = start + tl.arange(0, STEPS)[None, :]
        own = (sequence * tl.num_programs(0) + channel) * L + t  # (1, STEPS)
        shared = (sequence * N + n) * L + t  # (N, STEPS)
        u = tl.load(u_ptr + own, mask=t < L, other=0.0)
        delta = tl.load(delta_ptr + own, mask=t < L, other=0.0)
        B = tl.load(B_ptr + shared, mask=t < L, other=0.0)
        C = tl.load(C_ptr + shared, mask=t < L, other=0.0)

        a, b = tl.exp(delta * A), delta * u * B  # discretize: (N, STEPS), never stored
        kept, from_zero = tl.associative_scan((a, b), axis=1, combine_fn=then)
        h = kept * carry + from_zero
        y = tl.sum(C * h, axis=0, keep_dims=True)  # read out: (1, STEPS)

        tl.store(y_ptr + own, y, mask=t < L)
        carry = tl.sum(tl.where(t == start + STEPS - 1, h, 0.0), axis=1, keep_dims=True)


if have_triton():
    core = sample["u"], F.softplus(sample["delta"]), sample["A"], sample["B"], sample["C"]
    core = [x.to(DEVICE) for x in core]
    y = torch.empty_like(core[0])
    guarded(tiny_mamba)[3, 2](*core, y, L=37, N=4, STEPS=32)  # 3 channels of 2 sequences
    check("rung 4 is a fused selective scan", y, selective_scan(*core, method="sequential"))

# %% [markdown]
# That is Mamba's hardware-aware scan, in twenty lines. No tensor of shape (batch, dim, N, L) ever
# exists.

# %% [markdown] tags=["exercise"]
# **Puzzle 7: the fused forward.** Put the pieces together, without looking back if you can. From
# the state `h0`, scan $a = e^{\Delta A}$ and $b = \Delta u B$, and store $y = \sum_n C_n h_n$. Here
# `delta` is already $\Delta$. Leave a trail for the backward pass too: in `saved`, the state that
# *enters* each tile of `STEPS` steps. The first is `h0` itself.


# %% tags=["needs-triton"]
@triton.jit
def my_forward(
    u_ptr, delta_ptr, A_ptr, B_ptr, C_ptr, h0_ptr, y_ptr, saved_ptr,
    L, N: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    # u, delta, y: (batch, dim, L). A: (dim, N). B, C: (batch, N, L).
    # h0: (batch, dim, N). saved: (batch, dim, tiles, N).
    channel, sequence = tl.program_id(0), tl.program_id(1)
    dim, tiles = tl.num_programs(0), tl.cdiv(L, STEPS)  # cdiv divides, and rounds up
    ...


attempt("forward", my_forward)

# %% tags=["answer", "hide-input"]
solution("forward")

# %% [markdown]
# ## Rung 5: many channels
#
# All the channels share $B$ and $C$, and yet each of rung 4's 1,536 programs fetches them afresh.
# So give a program a **band** of several channels. The tile now has three axes, (steps, states,
# channels). Why time goes first is a story for [later](#which-thread-holds-what).

# %% tags=["hide-input"]
figure(
    hardware.program_tile(),
    caption="A program owns a band of channels and walks along it. For each tile it loads the "
    "thin tensors, makes the thick ones on the chip, and sums them away. Only the carry "
    "survives to the next tile.",
    alt="A grid of channels by time with one tile enlarged. Inside it, loaded inputs become "
    "gates and tokens, then states, then the output, with a carry looping back.",
)


# %% tags=["needs-triton"]
@triton.jit
def banded_mamba(
    u_ptr, delta_ptr, A_ptr, B_ptr, C_ptr, y_ptr,
    dim, L: tl.constexpr, N: tl.constexpr, STEPS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    d = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[None, :]  # (1, CHANNELS)
    sequence, n = tl.program_id(1), tl.arange(0, N)
    A = tl.load(A_ptr + d * N + n[:, None], mask=d < dim, other=0.0)  # (N, CHANNELS)
    carry = tl.zeros((N, CHANNELS), tl.float32)
    for start in range(0, L, STEPS):
        t = start + tl.arange(0, STEPS)[:, None]  # (STEPS, 1)
        own, inside = (sequence * dim + d) * L + t, (t < L) & (d < dim)  # (STEPS, CHANNELS)
        shared = (sequence * N + n) * L + t  # (STEPS, N)
        u = tl.load(u_ptr + own, mask=inside, other=0.0)
        delta = tl.load(delta_ptr + own, mask=inside, other=0.0)
        B = tl.load(B_ptr + shared, mask=t < L, other=0.0)[:, :, None]  # once for all the band
        C = tl.load(C_ptr + shared, mask=t < L, other=0.0)[:, :, None]

        a, b = tl.exp(delta[:, None, :] * A), (delta * u)[:, None, :] * B  # (STEPS, N, CHANNELS)
        kept, from_zero = tl.associative_scan((a, b), 0, then)
        h = kept * carry + from_zero
        carry = tl.sum(tl.where(t[:, :, None] == start + STEPS - 1, h, 0.0), axis=0)
        tl.store(y_ptr + own, tl.sum(C * h, axis=1), mask=inside)


if have_triton():
    core = sample["u"], F.softplus(sample["delta"]), sample["A"], sample["B"], sample["C"]
    core = [x.to(DEVICE) for x in core]
    y = torch.empty_like(core[0])
    guarded(banded_mamba)[1, 2](*core, y, dim=3, L=37, N=4, STEPS=32, CHANNELS=4)
    check("rung 5 takes three channels at once", y, selective_scan(*core, method="sequential"))

# %% [markdown]
# ## Rung 6: the five equations
#
# PyTorch is still doing the softplus before our kernel, and the skip and the mute after it, with a
# trip for each. This rung takes them in, and is the complete forward pass. Three things to notice:
#
# - Every load widens to fp32, and `tl.store` narrows again by itself. Half precision is for storage
#   only: a bf16 state of 256 could not even count up to 257.
# - $\Delta$ is zeroed after the softplus where the tile overhangs, as in puzzle 5.
# - The carry that enters each tile is written to `saved`, here of shape (batch, tiles, dim, N), so
#   that a band's states lie together. The backward pass will follow that **trail**.
#
# A kernel may call other `@triton.jit` functions, which are inlined and cost nothing. A plain
# Python function, the **launcher**, allocates the results and starts the programs. Each has
# `num_warps` warps, four by default. `guarded_launcher` puts `guarded` round its kernels.


# %% tags=["needs-triton"]
from figures.ladder.checks import guarded_launcher


@triton.jit
def load(pointers, mask):
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def softplus(x):  # log(1 + exp(x)), in a form that cannot overflow
    return tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x)))


@triton.jit
def forward_kernel(
    u_ptr, delta_ptr, A_ptr, B_ptr, C_ptr, D_ptr, z_ptr, bias_ptr, out_ptr, saved_ptr,
    dim, L: tl.constexpr, N: tl.constexpr, STEPS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    d = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    sequence, n = tl.program_id(1), tl.arange(0, N)
    cell, real = d * N + n[:, None], d < dim  # a place in (dim, N); a channel that exists
    A, D, bias = load(A_ptr + cell, real), load(D_ptr + d, real), load(bias_ptr + d, real)
    carry = tl.zeros((N, CHANNELS), tl.float32)
    for start in range(0, L, STEPS):
        slot = sequence * tl.cdiv(L, STEPS) + start // STEPS
        tl.store(saved_ptr + slot * dim * N + cell, carry, mask=real)
        t = start + tl.arange(0, STEPS)[:, None]
        own, inside = (sequence * dim + d) * L + t, (t < L) & real  # (STEPS, CHANNELS)
        shared = (sequence * N + n) * L + t  # (STEPS, N)
        u, z = load(u_ptr + own, inside), load(z_ptr + own, inside)
        B, C = load(B_ptr + shared, t < L)[:, :, None], load(C_ptr + shared, t < L)[:, :, None]

        delta = tl.where(inside, softplus(load(delta_ptr + own, inside) + bias), 0.0)  # step size
        a, b = tl.exp(delta[:, None, :] * A), (delta * u)[:, None, :] * B  # discretize
        kept, from_zero = tl.associative_scan((a, b), 0, then)  # scan
        h = kept * carry + from_zero
        carry = tl.sum(tl.where(t[:, :, None] == start + STEPS - 1, h, 0.0), axis=0)
        y = tl.sum(C * h, axis=1) + D * u  # read out
        tl.store(out_ptr + own, y * z * tl.sigmoid(z), mask=inside)  # mute


def fused_forward(u, delta, A, B, C, D, z, delta_bias):
    (batch, dim, L), N = u.shape, A.shape[1]
    STEPS, CHANNELS, warps = 32, 4, 4
    inputs = [x.contiguous() for x in (u, delta, A, B, C, D, z, delta_bias)]
    out = torch.empty_like(inputs[0])
    saved = torch.empty(batch, triton.cdiv(L, STEPS), dim, N, device=u.device)
    grid = triton.cdiv(dim, CHANNELS), batch
    forward_kernel[grid](*inputs, out, saved, dim, L, N, STEPS, CHANNELS, num_warps=warps)
    return out, saved


on_device = [x.to(DEVICE) for x in sample.values()]
if have_triton():  # neither the 3 channels nor the 37 steps fill a tile
    out, saved = guarded_launcher(fused_forward)(*on_device)
    check("rung 6 gives the five equations", out, truth)

# %% [markdown] tags=["exercise"]
# Rungs 4, 5 and 6 all compute the same exponentials. Which of the three changes will gain the most
# on our layer?

# %% [markdown] tags=["answer"]
# The first, by far: it removes the tensors that are $N$ times too large. It is
# {{ timings.gain("rung 4", "rung 3"):.1f }} times as fast as rung 3, and the other two together
# make a further factor of {{ timings.gain("rung 6", "rung 4"):.1f }}.

# %% tags=["hide-input"]
gains = [timings.gain(f"rung {i}", f"rung {i - 1}") for i in (4, 5, 6)]
holds("rung 4 gains the most, by far", gains[0] > 2 * max(gains[1:]))
holds("rung 5 is no faster", gains[1] <= 1)
table.add("rung 6", since="rung 3")

# %% [markdown]
# These few lines have brought us from the tree's {{ timings.ms("tree") / floor_ms:.0f }} times the
# floor to {{ timings.ms("rung 6") / floor_ms:.0f }}. But rung 5, which should have helped, has not.
# It loads less, and wastes the saving on talk between threads. [Chapter 12](#closing-the-gap) puts
# that right.

# %% [markdown] tags=["remember"]
# Load the thin tensors, make $a$, $b$ and $h$ in registers, and sum them away before you store.
# Compute in fp32, and pad with $\Delta = 0$.
# ([Code](kernels/mamba_kernels/selective/fused/forward_kernels.py#forward_tile),
# [test](tests/figures/test_ladder.py#test_each_rung_and_edit_agrees_with_autograd).)

# %% [markdown] page="backward"
# # Backward is a reversed scan
#
# *Autograd cannot see inside a kernel. What must we write in its place?*
#
# Ask the thermometer a backward question. If the reading after cup 3 had been one degree higher,
# how much higher would the last reading be? That extra degree has to survive the remaining gates,
# $a_4 a_5 a_6 a_7 = 1/8$. For cup 2, multiply that by $a_3$ as well. We are scanning again, from
# the other end.
#
# As in the code, write $dx$ for the gradient of the loss with respect to $x$. A state affects the
# loss in two ways. Whoever reads it sends back a gradient, $dh_t$. And it feeds the next state,
# through the *next* gate. Call the total $g_t$. By the chain rule,
#
# $$
# {\color{#cc6699} g_t} = {\color{#d98e00} a_{t+1}} \, {\color{#cc6699} g_{t+1}} +
# {\color{#cc6699} dh_t}
# $$
#
# with nothing beyond the last step. This is our own recurrence, with time reversed and the gates
# moved along by one.

# %% tags=["hide-input"]
figure(
    backward.mirror(),
    caption="The backward graph is the forward graph with the arrows between steps turned "
    "round. Each gate stays on its own edge, so the gate that leads into a step going "
    "forward is not the one that leads into it going back.",
    alt="Above, states flow left to right through gates. Below, gradients flow right to "
    "left through the same gates. The gate into state 1 is a1, and the gate into "
    "gradient 1 is a2.",
)

# %% [markdown]
# Once we have $g$, the rest is local. Differentiate $h_t = a_t h_{t-1} + b_t$ by each thing on its
# right:
#
# $$
# db_t = {\color{#cc6699} g_t}, \quad da_t = {\color{#cc6699} g_t} \, {\color{#2589cc} h_{t-1}},
# \quad {\color{#cc6699} g_{-1}} = {\color{#d98e00} a_0} \, {\color{#cc6699} g_0}
# $$
#
# The last is the gradient of the initial state. So every algorithm that we have met is also its own
# backward pass, and training is as parallel as inference. [Martin and
# Cundy](https://arxiv.org/abs/1709.04057) trained linear recurrent networks with parallel scans in
# this way, years before Mamba.


# %%
def scan_backward(a, h, dh):
    next_a = F.pad(a[..., 1:], (0, 1))  # a[t + 1]
    previous_h = F.pad(h[..., :-1], (1, 0))  # h[t - 1]
    g = scan(next_a, dh, reverse=True)
    return g * previous_h, g  # da, db


only_the_last = torch.tensor([0.0, 0, 0, 0, 0, 0, 0, 1])  # the loss is the last reading
da, db = scan_backward(gates, readings, dh=only_the_last)
print("1 / g =", 1 / db)

a, b = gates.clone().requires_grad_(), tokens.clone().requires_grad_()
by_autograd = torch.stack(torch.autograd.grad(sequential_scan(a, b, zero)[-1], [a, b]))
check("the gates' gradient", da, by_autograd[0])
check("the tokens' gradient", db, by_autograd[1])

# %% [markdown]
# The package's [general form](kernels/mamba_kernels/scans/derivatives.py#gradients) is the same few
# lines, for any axis and direction.
#
# ## Rung 7: the reversed scan
#
# In a kernel, shifting copies nothing: we just load the gate from one place further on. And
# `reverse=True` scans a tile from its far end, with rung 2's combine unchanged. A
# `torch.autograd.Function` then tells PyTorch which kernel is the other's backward, and what to
# keep between them.


# %% tags=["needs-triton"]
@triton.jit
def gated_scan_backward(a_ptr, h_ptr, dh_ptr, da_ptr, db_ptr, L, STEPS: tl.constexpr):
    t = tl.arange(0, STEPS)
    at = tl.program_id(0) * L + t
    next_a = tl.load(a_ptr + at + 1, mask=t + 1 < L, other=1.0)
    previous_h = tl.load(h_ptr + at - 1, mask=(t >= 1) & (t < L), other=0.0)
    dh = tl.load(dh_ptr + at, mask=t < L, other=0.0)
    _, g = tl.associative_scan((next_a, dh), 0, then, reverse=True)
    tl.store(da_ptr + at, g * previous_h, mask=t < L)
    tl.store(db_ptr + at, g, mask=t < L)


class GatedScan(torch.autograd.Function):  # for contiguous (rows, L), with a whole row in one tile
    @staticmethod
    def forward(ctx, a, b):
        h, (rows, L) = torch.empty_like(b), b.shape
        ctx.STEPS = triton.next_power_of_2(L)
        gated_scan[(rows,)](a, b, h, L, ctx.STEPS)
        ctx.save_for_backward(a, h)
        return h

    @staticmethod
    def backward(ctx, dh):
        a, h = ctx.saved_tensors
        da, db, (rows, L) = torch.empty_like(a), torch.empty_like(h), h.shape
        gated_scan_backward[(rows,)](a, h, dh.contiguous(), da, db, L, ctx.STEPS)
        return da, db


if have_triton():
    a, b = gates.to(DEVICE), tokens.to(DEVICE)
    dh, da, db = only_the_last.to(DEVICE), torch.empty_like(a), torch.empty_like(b)
    guarded(gated_scan_backward)[(1,)](a, readings.to(DEVICE), dh, da, db, L=8, STEPS=32)
    check("rung 7 gives both gradients", torch.stack([da, db]), by_autograd)

    leaves = [x[None].clone().requires_grad_() for x in (a, b)]
    last_reading = GatedScan.apply(*leaves)[0, -1]
    found = torch.cat(torch.autograd.grad(last_reading, leaves))
    check("and PyTorch finds it", found, by_autograd)

# %% [markdown]
# Put this in the socket, with autograd for everything round it, and our layer can train. The table
# gains two columns, for a forward and a backward pass together. (We work out their floor in the
# next chapter.)

# %% tags=["hide-input"]
table.add("rung 7")

# %% [markdown] tags=["exercise"]
# This backward pass has a bug, and yet it passed its author's test. Find the bug, and guess the
# test.
#
# ```python
# def buggy_backward(a, h, dh):
#     previous_h = F.pad(h[..., :-1], (1, 0))
#     g = scan(a, dh, reverse=True)
#     return g * previous_h, g
# ```

# %% [markdown] tags=["answer"]
# It uses $a_t$ where it needs $a_{t+1}$. If every gate is the same, that makes no difference, so a
# test on a moving average passes. Test with gates that vary.

# %% tags=["answer"]
for name, a in {"equal gates": torch.full((8,), 0.5), "our gates": gates}.items():
    _, right = scan_backward(a, readings, only_the_last)
    wrong = scan(a, only_the_last, reverse=True)
    print(f"{name}: error {relative_error(wrong, right):.2f}")

# %% [markdown] tags=["exercise"]
# **Puzzle 8: the reversed scan.** Compute $g_t = a_{t+1} g_{t+1} + dh_t$ for a row of any length,
# with nothing beyond its last step, and then the initial state's gradient, `dh0` $= a_0 g_0$. Take
# the tiles from last to first. With `reverse=True`, `tl.associative_scan` starts from a tile's far
# end, and `then` serves unchanged. Which step's $g$ is the carry? Mind the mask on $a_{t+1}$.


# %% tags=["needs-triton"]
@triton.jit
def my_reversed_scan(a_ptr, dh_ptr, g_ptr, dh0_ptr, L, STEPS: tl.constexpr):
    # a, dh, g: (rows, L). dh0: (rows,). One program for each row.
    row = tl.program_id(0)
    carry = 0.0
    for tile in range(tl.cdiv(L, STEPS) - 1, -1, -1):  # cdiv divides, and rounds up
        t = tile * STEPS + tl.arange(0, STEPS)
        ...  # load, scan, store, update the carry
    ...  # store dh0


attempt("reversed_scan", my_reversed_scan)

# %% tags=["answer", "hide-input"]
solution("reversed_scan")

# %% [markdown]
# ## Every gradient of the selective scan
#
# Now we take the [five equations](#the-sequential-scan) from the last to the first, and leave off
# the subscript $t$. Two rules are all that we need. A value that is used in several places collects
# a gradient from each. So a value that was *shared* along an axis has its gradient *summed* along
# that axis.
#
# **The mute**, $\text{out} = y \cdot z \sigma(z)$. The product rule, with
# $\sigma' = \sigma (1 - \sigma)$, gives
#
# $$
# \begin{aligned}
# dy &= d\text{out} \cdot z \, \sigma(z) \\
# dz &= d\text{out} \cdot y \, \sigma(z) \bigl(1 + z \, (1 - \sigma(z))\bigr)
# \end{aligned}
# $$
#
# **The read-out**, $y = \sum_n C_n h_n + D u$. All the channels share $C$, and all the steps and
# sequences share $D$:
#
# $$
# \begin{aligned}
# dh_n &= C_n \, dy \\
# dC_n &= \textstyle\sum_{\text{channels}} {\color{#2589cc} h_n} \, dy \\
# dD &= \textstyle\sum_{\text{batch},\, t} u \, dy
# \end{aligned}
# $$
#
# **The scan** turns $dh$ into $g$, as above, and so gives $da$ and $db$.
#
# **The gate**, $a_n = e^{\Delta A_n}$. An exponential is its own derivative, so the gradient of the
# exponent is $r_n = a_n \, da_n = g_n a_n h_{t-1,n}$. The exponent is a product, so it passes
# $r_n \Delta$ to $A_n$, and $r_n A_n$ to $\Delta$.
#
# **The token**, $b_n = \Delta B_n u$, has the gradient $g_n$. It passes that to each of its three
# factors, times the other two. We collect what arrives, remembering that $u$ also skipped through
# $D$:
#
# $$
# \begin{aligned}
# dA_n &= \textstyle\sum_{\text{batch},\, t} r_n \Delta \\
# dB_n &= \textstyle\sum_{\text{channels}} {\color{#cc6699} g_n} \Delta u \\
# d\Delta &= \textstyle\sum_n r_n A_n + u \sum_n {\color{#cc6699} g_n} B_n \\
# du &= \textstyle\Delta \sum_n {\color{#cc6699} g_n} B_n + D \, dy
# \end{aligned}
# $$
#
# **The softplus** has the sigmoid as its slope:
#
# $$
# \begin{aligned}
# d\text{delta} &= d\Delta \cdot \sigma(\text{delta} + \text{bias}) \\
# d\text{bias} &= \textstyle\sum_{\text{batch},\, t} d\text{delta}
# \end{aligned}
# $$
#
# That is all eight. Here they are in code, line for line, against autograd through our float64
# loop.


# %%
def selective_backward(dout, u, delta, A, B, C, D, z, delta_bias):
    # Give everything the axes (batch, dim, N, L), and run forward again.
    dout, u, z, delta = (x[:, :, None] for x in (dout, u, z, delta + delta_bias[:, None]))
    A, B, C, D = A[:, :, None], B[:, None], C[:, None], D[:, None, None]
    step, sigmoid = F.softplus(delta), z.sigmoid()
    a = torch.exp(step * A)
    h = scan(a, step * B * u)
    y = (C * h).sum(2, keepdim=True) + D * u

    dy = dout * z * sigmoid
    da, g = scan_backward(a, h, dh=C * dy)
    r, gB = a * da, (g * B).sum(2, keepdim=True)
    ddelta = ((r * A).sum(2, keepdim=True) + u * gB) * delta.sigmoid()
    return {
        "u": (step * gB + D * dy).squeeze(2),
        "delta": ddelta.squeeze(2),
        "A": (r * step).sum((0, 3)),
        "B": (g * step * u).sum(1),
        "C": (h * dy).sum(1),
        "D": (u * dy).sum((0, 2, 3)),
        "z": (dout * y * sigmoid * (1 + z * (1 - sigmoid))).squeeze(2),
        "delta_bias": ddelta.sum((0, 2, 3)),
    }


dout = torch.randn(truth.shape, generator=torch.Generator().manual_seed(1))
exact = {name: x.double().requires_grad_() for name, x in sample.items()}
gradients = torch.autograd.grad(selective_loop(**exact), list(exact.values()), dout.double())
true_gradients = dict(zip(exact, gradients, strict=True))
for name, gradient in selective_backward(dout, **sample).items():
    check(f"d{name}", gradient, true_gradients[name])

# %% [markdown] tags=["exercise"]
# Under zero-order hold the token is $b = w B u$, with $w = (e^{\Delta A} - 1)/A$ in place of
# $\Delta$. Which gradients change, and how?

# %% [markdown] tags=["answer"]
# In $du$ and $dB$, each state's $w_n$ replaces $\Delta$. Since $\partial w / \partial \Delta = a$,
# the second term of $d\Delta$ becomes $u \sum_n g_n B_n a_n$. And the token now depends on $A$, so
# $dA$ gains the sum of $g B u \, (\Delta a - w)/A$.

# %% tags=["answer"]
step, rate = torch.tensor(0.3, requires_grad=True), torch.tensor(-2.0, requires_grad=True)
a, w = discretize(step, rate, torch.tensor(1.0), "zoh")
slopes = torch.stack(torch.autograd.grad(w, [step, rate]))
check("the slopes of w", torch.stack([a, (step * a - w) / rate]), slopes)

# %% [markdown] tags=["remember"]
# The gradient of a scan is a reversed scan, with the gates shifted by one. Everything else is
# products and sums, but some of those products need the forward states.
# ([Code](kernels/mamba_kernels/scans/derivatives.py#gradients),
# [test](tests/scans/test_scan.py#test_initial_state_and_its_gradient).)

# %% [markdown] page="recomputation" nav="Recomputation"
# # Recomputation and the fused backward
#
# *The gradients need $h$, and the forward kernel threw it away. Now what?*
#
# Storing the states would undo all our work. For our layer, writing them and reading them back
# would take {{ storing_ms:.1f }} ms. Computing them all again takes one more round of exponentials,
# {{ exponentials_ms:.2f }} ms at best. Here **recomputation** is not the usual trade of time for
# memory. It saves both.
#
# There is a snag. The gradient travels from the last step to the first, and states can be made only
# from first to last. It is tempting to run the recurrence in reverse, as
# $h_{t-1} = (h_t - b_t)/a_t$. But that divides by gates, and we saw in [log space](#log-space) how
# that ends: what the thermometer has forgotten is gone.
#
# That is why rung 6 left a trail, of one carry for each tile. The backward pass takes the tiles
# from last to first, rebuilds the states of each from its saved carry, uses them, and lets them go.

# %% tags=["hide-input"]
figure(
    backward.checkpoints(),
    caption="Solid states are stored, and hollow ones exist only for a moment. The backward pass "
    "goes forward through one interval, a tile, to rebuild it, and then back through it with the "
    "gradient.",
    alt="Three timelines of 32 steps. The first stores all 32 states, the second 4, and the "
    "third those 4 and one rebuilt interval.",
)

# %% [markdown] tags=["exercise"]
# If you save a state every $c$ steps, how many states are alive at the worst moment? Which $c$ is
# best for $L = 2048$? What else might limit $c$ in a kernel?

# %% [markdown] tags=["answer"]
# $L/c$ saved and $c$ rebuilt: the same sum as the chunked scan's depth, and least at
# $\sqrt{L} \approx 45$. In a kernel the rebuilt states have to stay on the chip, so registers put a
# limit on $c$, whatever $L$ is.

# %% [markdown]
# ## The sums are the hard part
#
# The gradients are sums along different axes, at very different prices. A sum over *states* stays
# within a tile. $dA$, $dD$ and the bias are running totals over *time*, in registers, which meet
# those of the other *sequences* just once, at the end. But $dB$ and $dC$ are sums over *channels*,
# and the channels are spread over hundreds of programs, which must meet at every step. The sharing
# that made $B$ and $C$ cheap to read makes their gradients dear to write.
#
# So each program sums what it has, and adds that to a total in memory, which starts as zero. When
# others are adding at the same address, it takes an **atomic** addition. Those arrive in any order,
# so the last bits of the total differ from run to run.

# %% [markdown] tags=["exercise"]
# **Puzzle 9: a sum across programs.** Given $g$, compute
# $dB_n = \sum_{\text{channels}} g_n \Delta u$. Each program has one channel, so it holds only one
# term of each sum. `dB` starts at zero. First try the obvious: load `dB`, add your term and store
# it. Read what the checker says. Then use `tl.atomic_add(address, value, mask=...)`, which does all
# three with nobody coming in between.


# %% tags=["needs-triton"]
@triton.jit
def my_token_gradient(g_ptr, u_ptr, delta_ptr, dB_ptr, L, N: tl.constexpr, STEPS: tl.constexpr):
    # g: (batch, dim, N, L). u, delta: (batch, dim, L). dB: (batch, N, L).
    channel, sequence = tl.program_id(0), tl.program_id(1)
    dim = tl.num_programs(0)
    for start in range(0, L, STEPS):
        ...  # load, and add this channel's term to dB


attempt("token_gradient", my_token_gradient)

# %% tags=["answer", "hide-input"]
solution("token_gradient")

# %% [markdown]
# ## Rung 8: every gradient
#
# The kernel is `selective_backward`, a tile at a time. Each tile goes through three stages.
#
# 1. **Forward again**, from the saved carry, for $h$ and $y$.
# 2. **The reversed scan** of rung 7. It needs the *next* step's gate, which we make from the next
#    step's `delta`. Its carry is the first $g$ of the tile that we have just left.
# 3. **Products and sums.** The exponent's gradient was $r = g_t a_t h_{t-1}$. A tile cannot be
#    shifted, but it need not be: $a_t h_{t-1}$ is $h_t - b_t$.
#
# Past the end of the sequence `dout` is zero, so $g$ is zero there, and adds nothing to any sum.

# %% [markdown] tags=["exercise"]
# **Puzzle 10: the fused backward.** Differentiate puzzle 7. For each tile, last to first, rebuild
# $h$ from `saved`, scan $dh = C \, dy$ back into $g$, and take the five gradients. There is no $D$,
# $z$ or softplus. Which sums cross programs?


# %% tags=["needs-triton"]
@triton.jit
def my_backward(
    u_ptr, delta_ptr, A_ptr, B_ptr, C_ptr, saved_ptr, dy_ptr,
    du_ptr, ddelta_ptr, dA_ptr, dB_ptr, dC_ptr, L, N: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    # Shapes are as in puzzle 7, and dx has the shape of x. dA, dB and dC start at zero.
    # du = Δ Σn g B        ddelta = Σn r A + u Σn g B
    # dA = Σ r Δ, over steps and sequences        dB = Σ g Δ u and dC = Σ h dy, over channels
    channel, sequence = tl.program_id(0), tl.program_id(1)
    dim, tiles = tl.num_programs(0), tl.cdiv(L, STEPS)
    ...


attempt("backward", my_backward)

# %% tags=["answer", "hide-input"]
solution("backward")

# %% [markdown]
# Here is the whole of it, for a band of channels and all five equations. It opens as rung 6 does,
# and borrows its `load` and `softplus`.


# %% tags=["needs-triton"]
@triton.jit
def add(pointers, values, mask):  # "relaxed": do not wait for other loads and stores
    tl.atomic_add(pointers, values, mask=mask, sem="relaxed")


@triton.jit
def backward_kernel(
    u_ptr, delta_ptr, A_ptr, B_ptr, C_ptr, D_ptr, z_ptr, bias_ptr, dout_ptr, saved_ptr,
    du_ptr, ddelta_ptr, dA_ptr, dB_ptr, dC_ptr, dD_ptr, dz_ptr, dbias_ptr,
    dim, L: tl.constexpr, N: tl.constexpr, STEPS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    d = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    sequence, n = tl.program_id(1), tl.arange(0, N)
    cell, real = d * N + n[:, None], d < dim  # (N, CHANNELS)
    A, D, bias = load(A_ptr + cell, real), load(D_ptr + d, real), load(bias_ptr + d, real)
    carry, dA = tl.zeros((N, CHANNELS), tl.float32), tl.zeros((N, CHANNELS), tl.float32)
    dD, dbias = tl.zeros((STEPS, CHANNELS), tl.float32), tl.zeros((STEPS, CHANNELS), tl.float32)
    for done in range(0, L, STEPS):
        start = (L - 1 - done) // STEPS * STEPS  # the last tile first
        slot = sequence * tl.cdiv(L, STEPS) + start // STEPS
        entering = load(saved_ptr + slot * dim * N + cell, real)
        t = start + tl.arange(0, STEPS)[:, None]
        own, inside = (sequence * dim + d) * L + t, (t < L) & real  # (STEPS, CHANNELS)
        shared = (sequence * N + n) * L + t  # (STEPS, N)
        u, z = load(u_ptr + own, inside), load(z_ptr + own, inside)
        B, C = load(B_ptr + shared, t < L)[:, :, None], load(C_ptr + shared, t < L)[:, :, None]
        raw, dout = load(delta_ptr + own, inside) + bias, load(dout_ptr + own, inside)

        # 1. Forward again, from the saved state.
        delta, sigmoid = tl.where(inside, softplus(raw), 0.0), tl.sigmoid(z)
        a, b = tl.exp(delta[:, None, :] * A), (delta * u)[:, None, :] * B
        kept, from_zero = tl.associative_scan((a, b), 0, then)
        h = kept * entering + from_zero
        y, dy = tl.sum(C * h, axis=1) + D * u, dout * z * sigmoid

        # 2. The reversed scan, from the g of the tile after this one.
        dh = C * dy[:, None, :]
        next_delta = softplus(load(delta_ptr + own + 1, (t + 1 < L) & real) + bias)
        next_a = tl.exp(next_delta[:, None, :] * A)
        kept, from_zero = tl.associative_scan((next_a, dh), 0, then, reverse=True)
        g = kept * carry + from_zero
        carry = tl.sum(tl.where(t[:, :, None] == start, g, 0.0), axis=0)

        # 3. Products and sums.
        r, gB = g * (h - b), tl.sum(g * B, axis=1)  # h - b is a[t] h[t - 1]
        ddelta = (tl.sum(r * A, axis=1) + u * gB) * tl.sigmoid(raw)
        tl.store(du_ptr + own, delta * gB + D * dy, mask=inside)
        tl.store(ddelta_ptr + own, ddelta, mask=inside)
        tl.store(dz_ptr + own, dout * y * sigmoid * (1 + z * (1 - sigmoid)), mask=inside)
        add(dB_ptr + shared, tl.sum(g * (delta * u)[:, None, :], axis=2), t < L)
        add(dC_ptr + shared, tl.sum(h * dy[:, None, :], axis=2), t < L)
        dA += tl.sum(r * delta[:, None, :], axis=0)
        dD, dbias = dD + u * dy, dbias + ddelta
    add(dA_ptr + cell, dA, real)
    add(dD_ptr + d, tl.sum(dD, axis=0)[None, :], real)
    add(dbias_ptr + d, tl.sum(dbias, axis=0)[None, :], real)


# %% [markdown]
# Its launcher makes room for the eight gradients, with zeros in fp32 for those that are sums. Then
# a `Function` joins the pair. It keeps the inputs and the trail, and nothing else.


# %% tags=["needs-triton"]
from figures.ladder.checks import check_each  # `check`, for nine tensors at once


def fused_backward(dout, saved, u, delta, A, B, C, D, z, delta_bias):
    (batch, dim, L), N = u.shape, A.shape[1]
    STEPS, CHANNELS, warps = 32, 4, 4
    inputs = [x.contiguous() for x in (u, delta, A, B, C, D, z, delta_bias)]
    du, ddelta, dz = (torch.empty_like(inputs[i]) for i in (0, 1, 6))
    dA, dB, dC, dD, dbias = (torch.zeros_like(inputs[i]).float() for i in (2, 3, 4, 5, 7))
    gradients = du, ddelta, dA, dB, dC, dD, dz, dbias
    launch = backward_kernel[triton.cdiv(dim, CHANNELS), batch]
    launch(*inputs, dout, saved, *gradients, dim, L, N, STEPS, CHANNELS, num_warps=warps)
    return gradients


class MambaScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *inputs):
        out, saved = fused_forward(*inputs)
        ctx.save_for_backward(saved, *inputs)
        return out

    @staticmethod
    def backward(ctx, dout):
        return fused_backward(dout.contiguous(), *ctx.saved_tensors)


def check_pair(name, forward, backward):
    out, saved = guarded_launcher(forward)(*on_device)
    gradients = guarded_launcher(backward)(dout.to(DEVICE), saved, *on_device)
    check_each(f"{name} gives out and all eight gradients", out, gradients, truth, true_gradients)


if have_triton():
    check_pair("rung 8", fused_forward, fused_backward)

# %% [markdown]
# ## Train on it
#
# You now have everything that Mamba needs from a kernel. So let a thermometer learn its own dips.
# It sees four rows of cups, where anything at 90 °C is tea, and is told only the readings that we
# want. It has four weights, and the one that matters is `slope`, which lets a cup's temperature set
# its $\Delta$. We train it twice, on your kernels and on the plain loop.


# %% tags=["needs-triton", "slow"]
def train_thermometer(scan_function):
    torch.manual_seed(0)
    tea = torch.rand(1, 4, 32) < 0.3
    u = torch.where(tea, 0.9, 0.6 * torch.rand(1, 4, 32))  # in hundreds of degrees
    wanted = scan(torch.where(tea, 1.0, 0.5), torch.where(tea, 0.0, u / 2)).to(DEVICE)
    u, ones = u.to(DEVICE), torch.ones(1, 4, 32, device=DEVICE)

    weights = torch.tensor([0.0, 0, 0, 1], device=DEVICE, requires_grad=True)
    optimizer, losses = torch.optim.Adam([weights], lr=0.1), []
    for _ in range(25):
        slope, bias, leak, gain = weights
        delta, A = slope * (10 * u - 6), -leak.exp().expand(4, 1)
        B, C, D = ones[:, :1], gain * ones[:, :1], torch.zeros(4, device=DEVICE)
        loss = F.mse_loss(scan_function(u, delta, A, B, C, D, ones, bias.expand(4)), wanted)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    slope, bias = weights.tolist()[:2]
    return losses, F.softplus(slope * (10 * torch.tensor([0.3, 0.9]) - 6) + bias)


if have_triton():
    losses, (in_water, in_tea) = train_thermometer(MambaScan.apply)
    print(f"loss: {losses[0]:.3f} at first, and {losses[-1]:.3f} after 25 steps")
    print(f"a dip lasts {in_water:.2f} s at 30 °C, and {in_tea:.2f} s in tea")
    check("it learns just as autograd does", losses, train_thermometer(selective_loop)[0], 1e-4)
    holds("it learns to skip the tea", losses[-1] < losses[0] / 5 and in_tea < in_water / 10)

# %% [markdown] tags=["exercise"]
# Where does the table's floor for forward plus backward come from? Count the bytes for each element
# of `u`, and the fewest exponentials that any recomputing kernel needs.

# %% [markdown] tags=["answer"]
# The backward reads `u`, `delta`, `z` and `dout`, and writes three gradients: 14 bytes, on top of
# the forward's 8, or {{ timings.limits_ms(BOTH)[0]:.2f }} ms in all. Every gate is computed at
# least twice, which takes {{ timings.limits_ms(BOTH)[1]:.2f }} ms.

# %% tags=["hide-input"]
holds("recomputing saves time", timings.gain("rung 8", "rung 7", BOTH) > 1)
table.add("rung 8")

# %% [markdown]
# Training on rung 8 is {{ timings.gain("rung 8", "rung 7", BOTH):.1f }} times as fast as on rung 7,
# in {{ timings.megabytes("rung 8", BOTH) / timings.megabytes("rung 7", BOTH):.0% }} of the memory.
# The plan needs no GPU: the table's "chunks" follow it [in plain
# PyTorch](kernels/mamba_kernels/selective/chunked/passes.py#backward), and are what you get when
# there is no Triton.

# %% [markdown] tags=["remember"]
# Save a carry now and then, and rebuild the rest on the chip: that is faster than reading it. What
# is shared going forward must be summed going back.
# ([Code](kernels/mamba_kernels/selective/fused/backward_kernels.py#backward_tile),
# [test](tests/figures/test_ladder.py#test_each_rung_and_edit_agrees_with_autograd).)

# %% [markdown] page="tuning" nav="Closing the gap"
# # Closing the gap
#
# *Your kernels move few bytes. What stands between them and the floor?*
#
# Rung 8 takes {{ timings.gain("floor", "rung 8", BOTH):.0f }} times as long as the floor. From here
# on the mathematics stays as it is, and we change only who does what, one edit at a time.
# [`edit`](figures/ladder/edits.py#edit) applies a diff to your two kernels and their launchers, and
# gives a new pair. A line that starts with `@@` says which functions the lines below it change. To
# see the whole result of edit 1, `print(edit_1)`.
#
# ## Which thread holds what
#
# You cannot tell Triton which thread should hold which number of a tile, but you can know its
# habit. A tile that comes straight from memory is dealt in short runs of neighbours, as rung 2's
# was. One that is made on the chip, as $a$ and $b$ are, is dealt like a pack of cards: in order,
# last axis first, one number to each thread, and round again when the threads run out.


# %%
def deal(steps, N, channels, warps):  # the thread that holds each number of a tile
    return torch.arange(steps * N * channels).view(steps, N, channels) % (32 * warps)


print("rung 8, one recurrence is held by threads", deal(32, 16, 4, warps=4)[:6, 0, 0].tolist())
print("8 channels and one warp, by threads      ", deal(8, 16, 8, warps=1)[:6, 0, 0].tolist())

# %% tags=["hide-input"]
figure(
    tuning.dealt(
        {
            "Rung 8: 128 threads": deal(32, 16, 4, warps=4),
            "Edit 1: 32 threads": deal(8, 16, 8, warps=1),
        }
    ),
    caption="The thread that holds each number, for the first five of sixteen states. Above, "
    "one step uses up only half the threads, so a recurrence changes hands at every step. "
    "Below, each step is dealt in just the same way, so thread 0 keeps its four states for good.",
    alt="Two sets of grids of states by channels, numbered by thread. In the first, the top "
    "left square is thread 0, then 64, then 0. In the second it is always thread 0.",
)

# %% [markdown]
# Each state of each channel is a recurrence of its own. Rung 8's tile has 64 of them and 128
# threads, so every one is passed back and forth between two warps, through shared memory. With at
# least as many recurrences as threads, and time as the first axis, **a thread owns a few
# recurrences, and does all their steps itself**. Our layer has nearly 200,000, enough to fill the
# card without ever cutting one up.
#
# ## Edit 1: one warp
#
# Take eight channels and one warp, which is four recurrences to a thread. All their steps must fit
# in its registers, so the tile gets shorter. *Predict:* the forward scan needs no talk at all, so
# it should gain most. But a trail every 8 steps is four times as large.

# %% tags=["needs-triton"]
from figures.ladder.edits import edit

edit_1 = edit(fused_forward, """
@@ fused_forward, fused_backward
-    STEPS, CHANNELS, warps = 32, 4, 4
+    STEPS, CHANNELS, warps = 8, 8, 1
""")  # fmt: skip
if have_triton():
    check_pair("edit 1", *edit_1.launchers)

# %% tags=["hide-input"]
gains = [timings.gain("edit 1", "rung 8", which) for which in (FORWARD, BOTH)]
holds("the forward pass gains most", gains[0] > gains[1] > 1)
table.add("edit 1", since="rung 8")

# %% [markdown]
# Three numbers in the launchers have made the forward pass
# {{ timings.gain("edit 1", "rung 8"):.1f }} times as fast, and the two passes together
# {{ timings.gain("edit 1", "rung 8", BOTH):.1f }} times.
#
# ## Edit 2: a plain loop
#
# If one thread holds every step, we need no tree. After all that, the fastest scan is the loop that
# we began with, run in registers. `tl.static_range` unrolls it, so `i` is a constant in each copy.
# `pick` is rung 3's trick for reading one step of a tile, and `put` writes one. They look costly,
# but the compiler sees that they only name a register. (`pick` treats the bits as integers, whose
# sums with zero the compiler feels free to drop.)
#
# Going back, each step multiplies by its own gate *before* it passes the gradient on. So nobody
# needs a neighbour's gate any more.


# %% tags=["needs-triton"]
@triton.jit
def pick(x, i):  # x[i]
    chosen = tl.arange(0, x.shape[0])[:, None, None] == i
    bits = tl.where(chosen, x.to(tl.int32, bitcast=True), 0)
    return tl.sum(bits, axis=0).to(tl.float32, bitcast=True)


@triton.jit
def put(x, i, value):  # x, with x[i] = value
    return tl.where(tl.arange(0, x.shape[0])[:, None, None] == i, value, x)


@triton.jit
def loop_forward(a, b, carry):
    h = b
    for i in tl.static_range(a.shape[0]):
        carry = pick(a, i) * carry + pick(b, i)
        h = put(h, i, carry)
    return h, carry


@triton.jit
def loop_backward(a, dh, carry):  # the carry is a[t + 1] g[t + 1]
    g = dh
    for i in tl.static_range(a.shape[0] - 1, -1, -1):
        here = pick(dh, i) + carry
        g, carry = put(g, i, here), pick(a, i) * here
    return g, carry


# %% [markdown]
# *Predict:* little change going forward, where Triton's scan was already a loop. The backward pass
# loses half its exponentials, and the shuffles that `reverse=True` uses to turn a tile round.

# %% tags=["needs-triton"]
edit_2 = edit(edit_1, """
@@ forward_kernel
-        kept, from_zero = tl.associative_scan((a, b), 0, then)  # scan
-        h = kept * carry + from_zero
-        carry = tl.sum(tl.where(t[:, :, None] == start + STEPS - 1, h, 0.0), axis=0)
+        h, carry = loop_forward(a, b, carry)
@@ backward_kernel
-        kept, from_zero = tl.associative_scan((a, b), 0, then)
-        h = kept * entering + from_zero
+        h, _ = loop_forward(a, b, entering)
@@ backward_kernel
-        next_delta = softplus(load(delta_ptr + own + 1, (t + 1 < L) & real) + bias)
-        next_a = tl.exp(next_delta[:, None, :] * A)
-        kept, from_zero = tl.associative_scan((next_a, dh), 0, then, reverse=True)
-        g = kept * carry + from_zero
-        carry = tl.sum(tl.where(t[:, :, None] == start, g, 0.0), axis=0)
+        g, carry = loop_backward(a, dh, carry)
""")  # fmt: skip
if have_triton():
    check_pair("edit 2", *edit_2.launchers)

# %% tags=["hide-input"]
holds("the forward pass hardly moves", 0.9 < timings.gain("edit 2", "edit 1") < 1.1)
table.add("edit 2", since="rung 8")

# %% [markdown]
# The forward pass has hardly moved, and the two together have gained a factor of
# {{ timings.gain("edit 2", "edit 1", BOTH):.1f }}.
#
# ## Edit 3: less work for each state
#
# Whatever happens for every state is paid for sixteen times, so move all that you can outside. The
# hardware's exponential is base 2, and $e^{\Delta A} = 2^{\Delta A \log_2 e}$. So we scale $A$
# once, before the loop, and call that the `rate`. And look again at the figure: threads 0, 8, 16
# and 24 share a channel, and each of them works out the same softplus. The compiler would rather
# repeat work than pass its result between threads. But it treats a sum as a wall, even a sum of one
# term. What goes into `once` is dealt out as a small tile of its own, with each number in just one
# thread, and only the results are passed round.


# %% tags=["needs-triton"]
@triton.jit
def once(x):
    return tl.sum(x[None], axis=0)


# %% [markdown]
# *Predict:* the same bytes and gates, in fewer instructions. That helps only as far as the threads
# were computing, and not waiting.

# %% tags=["needs-triton"]
edit_3 = edit(edit_2, """
@@ forward_kernel, backward_kernel
     A, D, bias = load(A_ptr + cell, real), load(D_ptr + d, real), load(bias_ptr + d, real)
+    rate = A * 1.44269504  # log2(e)
@@ forward_kernel
-        a, b = tl.exp(delta[:, None, :] * A), (delta * u)[:, None, :] * B  # discretize
+        delta = once(delta)
+        a, b = tl.exp2(delta[:, None, :] * rate), (delta * u)[:, None, :] * B
@@ backward_kernel
-        a, b = tl.exp(delta[:, None, :] * A), (delta * u)[:, None, :] * B
+        delta = once(delta)
+        a, b = tl.exp2(delta[:, None, :] * rate), (delta * u)[:, None, :] * B
""")  # fmt: skip
if have_triton():
    check_pair("edit 3", *edit_3.launchers)

# %% tags=["hide-input"]
holds("you are ahead", [timings.gain("edit 3", "mamba-ssm", x) > 1 for x in (FORWARD, BOTH)])
table.add("edit 3", since="rung 8")

# %% [markdown]
# That is a factor of {{ timings.gain("edit 3", "edit 2"):.2f }} going forward, and
# {{ timings.gain("edit 3", "edit 2", BOTH):.2f }} with the backward pass. On our layer, your
# kernels are now faster than the official ones, in both columns. Next, the waiting.
#
# ## Edit 4: staging B and C
#
# A load from memory takes as long as hundreds of instructions to arrive, and our warp asks for each
# tile only when it has finished the last. `num_stages` tells Triton to ask for the next few tiles
# early, and to park them in shared memory. That is called **staging**.
#
# $B$ and $C$ deserve more. A tile's share of each is sixteen scraps, one from every state's row,
# and every band widens the same scraps to fp32. So the launcher copies them once, with time first.

# %% tags=["hide-input"]
figure(
    tuning.staging(),
    caption="Above, one tile's share of B in memory, for four states and four tiles. "
    "Below, staging hides each wait for memory behind the work on the tile before.",
    alt="A strip of memory with four scattered marks, and one with four marks together. Then "
    "loads and scans take turns on one timeline, and overlap on a second, shorter one.",
)

# %% [markdown]
# *Predict:* each copy is a fiftieth of the size of `u`, and costs next to nothing. A tile's time
# goes from the sum of waiting and working towards the larger of the two: a factor of 2 at most.

# %% tags=["needs-triton"]
edit_4 = edit(edit_3, """
@@ fused_forward, fused_backward
+    B, C = B.mT.float(), C.mT.float()  # (batch, L, N)
     inputs = [x.contiguous() for x in (u, delta, A, B, C, D, z, delta_bias)]
@@ fused_backward
-    return gradients
+    return du, ddelta, dA, dB.mT, dC.mT, dD, dz, dbias
@@ forward_kernel, backward_kernel
-        shared = (sequence * N + n) * L + t  # (STEPS, N)
+        shared = (sequence * L + t) * N + n
@@ forward_kernel
-    for start in range(0, L, STEPS):
+    for start in tl.range(0, L, STEPS, num_stages=4):
@@ backward_kernel
-    for done in range(0, L, STEPS):
+    for done in tl.range(0, L, STEPS, num_stages=4):
""")  # fmt: skip
if have_triton():
    check_pair("edit 4", *edit_4.launchers)

# %% tags=["hide-input"]
holds("staging gains, and well short of 2", 1 < timings.gain("edit 4", "edit 3") < 1.5)
table.add("edit 4", since="rung 8")

# %% [markdown]
# We get {{ timings.gain("edit 4", "edit 3"):.2f }} going forward, well short of 2. A processor
# turns to another warp while one waits, so much of the waiting was hidden already.
#
# ## Edit 5: two levels of saved states
#
# Edit 1 left a debt. A trail of 16 states in fp32 every 8 steps is 8 bytes for each element of `u`,
# as much as everything else that the forward pass moves, and every layer keeps its own until the
# backward pass. Longer tiles would not fit in registers. So we play the same trick twice: save a
# state for every **chunk** of 32 steps, and on reaching a chunk, rebuild from it the state that
# enters each of its four tiles.

# %% tags=["hide-input"]
figure(
    tuning.two_levels(),
    caption="Each row enlarges one box of the row above. Only the solid states are ever in memory.",
    alt="Four chunks each start with a stored state. One chunk opens into four tiles with "
    "rebuilt states, and one tile into eight steps.",
)


# %% tags=["needs-triton"]
@triton.jit
def rebuild(h, first, u_ptr, delta_ptr, B_ptr, rate, bias, real, L, N, STEPS: tl.constexpr):
    """From the state h that enters a chunk at step `first`, the state that enters each tile."""
    starts = tl.broadcast_to(h[None], (32 // STEPS, h.shape[0], h.shape[1]))
    for tile in tl.static_range(1, 32 // STEPS):
        t = first + (tile - 1) * STEPS + tl.arange(0, STEPS)[:, None]
        u, B = load(u_ptr + t, (t < L) & real), load(B_ptr + t * N, t < L)[:, :, None]
        delta = once(softplus(load(delta_ptr + t, (t < L) & real) + bias))
        _, h = loop_forward(tl.exp2(delta[:, None, :] * rate), (delta * u)[:, None, :] * B, h)
        starts = put(starts, tile, h)
    return starts


# %% [markdown]
# *Predict:* the trail shrinks from {{ trail_mb:.0f }} MB to {{ trail_mb / 4:.0f }}, and the forward
# pass has less to write. The backward pass pays, by computing three quarters of the gates once
# more.

# %% tags=["needs-triton"]
edit_5 = edit(edit_4, """
@@ fused_forward
-    saved = torch.empty(batch, triton.cdiv(L, STEPS), dim, N, device=u.device)
+    saved = torch.empty(batch, triton.cdiv(L, 32), dim, N, device=u.device)
@@ forward_kernel, backward_kernel
-        slot = sequence * tl.cdiv(L, STEPS) + start // STEPS
+        slot = sequence * tl.cdiv(L, 32) + start // 32
@@ forward_kernel
-        tl.store(saved_ptr + slot * dim * N + cell, carry, mask=real)
+        if start % 32 == 0:
+            tl.store(saved_ptr + slot * dim * N + cell, carry, mask=real)
@@ backward_kernel
+    starts = tl.zeros((32 // STEPS, N, CHANNELS), tl.float32)
+    row = (sequence * dim + d) * L
+    mine = u_ptr + row, delta_ptr + row, B_ptr + sequence * L * N + n[None, :]
     for done in tl.range(0, L, STEPS, num_stages=4):
@@ backward_kernel
         entering = load(saved_ptr + slot * dim * N + cell, real)
+        if (done == 0) | (start % 32 == 32 - STEPS):  # the last tile of its chunk
+            starts = rebuild(entering, start // 32 * 32, *mine, rate, bias, real, L, N, STEPS)
+        entering = pick(starts, start % 32 // STEPS)
""")  # fmt: skip
if have_triton():
    check_pair("edit 5", *edit_5.launchers)

# %% tags=["hide-input"]
saving = timings.megabytes("edit 4", BOTH) - timings.megabytes("edit 5", BOTH)
holds("the memory falls just as we counted", abs(saving / (0.75 * trail_mb) - 1) < 0.02)
holds("training pays in time", timings.gain("edit 5", "edit 4", BOTH) < 1)
holds("you beat mamba-ssm", [timings.gain("edit 5", "mamba-ssm", x) > 1 for x in (FORWARD, BOTH)])
memories = [timings.megabytes(name, BOTH) for name in ("edit 5", "mamba-ssm")]
holds("in the same memory", math.isclose(*memories, rel_tol=0.05))
table.add("edit 5", since="rung 8")

# %% [markdown]
# The memory falls just as we counted, and training takes
# {{ timings.gain("edit 4", "edit 5", BOTH) - 1:.0% }} longer. Memory limits the size of a model, so
# we accept the trade. You are still ahead of mamba-ssm, and now in the same memory.

# %% [markdown] tags=["remember"]
# Give each thread whole recurrences, do as little as possible for each state, and ask for memory
# before you need it. ([Code](kernels/mamba_kernels/selective/fused/equations.py#scan_tile),
# [test](tests/figures/test_ladder.py#test_triton_deals_tiles_out_as_the_tutorial_says).)

# %% [markdown] page="splitting" nav="Loop or tree?"
# # Loop or tree?
#
# *We built a tree, and then went back to a loop. When is that the wrong choice?*
#
# Mamba's paper uses a parallel scan. The authors of [Griffin](https://arxiv.org/abs/2402.19427), a
# similar model, found that a plain loop was much faster on their TPUs, and warned that this might
# not carry over to other hardware. On a GPU we can settle it by measuring, because loop and tree
# are the two ends of one dial: how many of a warp's threads lie along time.

# %% tags=["hide-input"]
figure(
    hardware.loop_to_tree(),
    caption="The same four threads, dealt out three ways. The loop needs no shuffles (orange), "
    "but it needs four channels to keep four threads busy. The tree keeps them busy "
    "with one.",
    alt="Three tiles: four threads stacked over four channels, two by two, and four threads "
    "in a row along time with arrows between them.",
)

# %% [markdown]
# The loop does the least work, so it should win whenever there are enough rows, batch × dim, to
# fill the card. With fewer, processors stand idle, and the tree's extra work is done by threads
# that had nothing else to do. To test that, we race the package's loop against the trees of [a bare
# measuring kernel](figures/measure/tile_kernel.py#_tree_kernel), each at its best tile.

# %% [markdown] tags=["exercise"]
# An H100 or H200 has 132 processors. Each runs four warps at a time, and wants at least one spare
# for each, to turn to while another waits. Suppose that a warp takes 8 channels. About how many
# rows fill the card? Does the length matter?

# %% [markdown] tags=["answer"]
# $132 \times 4 \times 2 \times 8$, or about 8,000 rows. Our layer has 12,288. Length should hardly
# matter: doubling it doubles the time of either kernel. So on the map below, expect the border to
# be level, at some thousands of rows.

# %% tags=["hide-input"]
unsplit = results.best_tiles(split=False).dropna()
lead = unsplit.pivot(index="rows", columns="length", values="loop_over_tree")  # a tree's
loop_wins_at = lead.index[lead.max(axis=1) < 1].min()
holds("a tree wins with few rows", lead.iloc[0].dropna() > 1)
holds("the loop wins before the card is full", loop_wins_at < 8000)
holds("the tree's lead is smaller on short sequences", lead.iloc[0, 0] == lead.iloc[0].min())
holds(
    "the margins are small on a full card",
    lead.loc[loop_wins_at:].stack().dropna().between(0.7, 1.4),
)
holds("a tree is ahead again at the top", lead.iloc[-1].dropna() > 1)
figure(
    charts.loop_or_tree(),
    caption="Which kind of tile is fastest, and by how much. With each sequence whole, read up a "
    "column to see the tree lose its lead as rows are added. The blank corner was not measured, "
    "and the other view is for the next section.",
    alt="A map over rows and length, with each cell coloured by whether a loop or a tree is "
    "faster.",
)

# %% [markdown]
# With few rows a tree wins, by up to {{ lead.max(axis=None):.1f }} times. At
# {{ loop_wins_at:,d }} rows the loop wins at every length. It takes about 8,000 to fill the card,
# but the loop does less work, and can win sooner.
#
# Three things we did not predict. Length does matter: on short sequences the tree has little lead.
# Once the card is full, the margins are small, since loop and tree compute the same exponentials.
# And in the top row, a very shallow tree is ahead again. Its threads hold *all* the states of a
# channel, and so never have to talk to sum them. With that many rows, that seems to be worth a
# round of shuffles.
#
# ## Edit 6: splitting time
#
# There is another way to find work for idle processors, and we know it already: summarise, scan the
# summaries, finish, with whole programs as the workers. A first launch runs each **piece** of the
# sequence from a zero state, and keeps only its summary. The product of a piece's gates comes
# almost free, because exponents add:
#
# $$
# {\color{#d98e00} a_t \cdots a_s} = \exp\bigl(A \, (\Delta_s + \dots + \Delta_t)\bigr)
# $$
#
# The thermometer needs only the total time that it has spent in the water.

# %%
elapsed, from_zero = dips[4:].sum(), scan(gates[4:], tokens[4:])[-1]  # your friend's four cups
check("two numbers cross a piece", torch.exp(-elapsed) * readings[3] + from_zero, readings[7])

# %% tags=["hide-input"]
figure(
    tuning.splitting(),
    caption="Splitting does nearly everything twice. It ends sooner only if the extra programs "
    "find processors that were idle.",
    alt="One program does four pieces in turn. Four programs each summarise a piece, wait for "
    "a short scan and then finish it, in half the time.",
)

# %% [markdown]
# The grid gains an axis for eight pieces, and the forward kernel runs twice. We leave the backward
# pass as it is. (Without the `once`, Triton would deal the carry out to suit its load, and then
# deal it afresh at every step.)
#
# *Predict:* every gate is computed twice, so our layer, which fills the card, should take up to
# twice as long. But lay its eight sequences end to end, as one. That is the same work in an eighth
# of the rows, and there splitting should win back most of what is lost.

# %% tags=["needs-triton"]
edit_6 = edit(edit_5, """
@@ forward_kernel
+    kept_ptr, carry_ptr, PIECE: tl.constexpr, SUMMARISE: tl.constexpr,
 ):  # fmt: skip
@@ forward_kernel
-    carry = tl.zeros((N, CHANNELS), tl.float32)
-    for start in tl.range(0, L, STEPS, num_stages=4):
+    first = tl.program_id(2) * PIECE
+    edge = (tl.program_id(2) * tl.num_programs(1) + sequence) * dim * N + cell
+    carry, elapsed = once(load(carry_ptr + edge, real)), tl.zeros((STEPS, CHANNELS), tl.float32)
+    for start in tl.range(first, tl.minimum(first + PIECE, L), STEPS, num_stages=4):
@@ forward_kernel
-        tl.store(out_ptr + own, y * z * tl.sigmoid(z), mask=inside)  # mute
+        elapsed += delta
+        if not SUMMARISE:  # Otherwise nothing uses y, and the compiler drops it.
+            tl.store(out_ptr + own, y * z * tl.sigmoid(z), mask=inside)
+    if SUMMARISE:
+        tl.store(kept_ptr + edge, tl.exp(tl.sum(elapsed, axis=0) * A), mask=real)
+        tl.store(carry_ptr + edge, carry, mask=real)
@@ fused_forward
-    forward_kernel[grid](*inputs, out, saved, dim, L, N, STEPS, CHANNELS, num_warps=warps)
+    PIECE = 32 * triton.cdiv(L, 8 * 32)  # up to eight pieces, of whole chunks
+    launch = forward_kernel[*grid, triton.cdiv(L, PIECE)]
+    arguments = *inputs, out, saved, dim, L, N, STEPS, CHANNELS
+    kept, from_zero = torch.zeros(2, 1 + 8, batch, dim, N, device=u.device)
+    launch(*arguments, kept[1:], from_zero[1:], PIECE, True, num_warps=warps)  # summarise
+    carries = scan(kept, from_zero, dim=0)  # scan the summaries
+    launch(*arguments, kept, carries, PIECE, False, num_warps=warps)  # finish
""")  # fmt: skip
if have_triton():
    check_pair("edit 6", *edit_6.launchers)

# %% tags=["hide-input"]
whole_ms, split_ms = timings.long_sequence_ms("edit 5"), timings.long_sequence_ms("edit 6")
holds("splitting slows our layer", timings.gain("edit 6", "edit 5") < 1)
holds("but by less than twice", timings.gain("edit 5", "edit 6") < 2)
holds("it wins back most", whole_ms - split_ms > (whole_ms - timings.ms("edit 5")) / 2)
bottom = results.best_tiles(split=True).query("rows == rows.min()")
holds("the split loop beats every tree in the bottom row", bottom["loop_over_tree"] < 1)
table.add("edit 6", since="rung 8")

# %% [markdown]
# | Forward, ms | Whole | Split |
# |---|--:|--:|
# | eight sequences | {{ timings.ms("edit 5"):.2f }} | {{ timings.ms("edit 6"):.2f }} |
# | one long sequence | {{ whole_ms:.2f }} | {{ split_ms:.2f }} |
#
# Both predictions hold. And in the map's second view,
# the split loop beats every tree in the bottom row (we did not split the trees). So this edit is a
# side branch, to take only when rows are few. In the package, [a small
# rule](kernels/mamba_kernels/selective/fused/plan.py#plan_forward) decides from the shape and the
# size of the card. It leaves our layer whole.

# %% [markdown] tags=["remember"]
# Parallelism over time costs extra work, so buy only as much as it takes to fill the card. With
# enough rows, that is little or none.
# ([Code](kernels/mamba_kernels/selective/fused/summaries.py#cross_pieces),
# [test](tests/selective/test_fused.py#test_split_time_matches_the_loop).)

# %% [markdown] page="measurements" nav="Our kernel"
# # Our kernel, and its rivals
#
# *What is left between your kernels and the ones that you would import?*
#
# A factor of about two, which we come to below, and manners. A library must take any strides and
# any $N$, do without $z$ or $D$, start from a given state, and keep packed documents apart. That
# takes dozens of arguments, so the package bundles them in named tuples, which Triton passes field
# by field. You have met what is in each.
#
# - A [`Strided`](kernels/mamba_kernels/selective/fused/arguments.py#Strided) is a pointer with its
#   three strides: your `u_ptr + own`.
# - `x`, the [`Operands`](kernels/mamba_kernels/selective/fused/arguments.py#Operands), is your
#   `u_ptr` to `bias_ptr`. An absent input is `None`, and its code is never compiled.
# - `K`, the [`Config`](kernels/mamba_kernels/selective/fused/arguments.py#Config), has the
#   compile-time constants. `K.steps` is your `STEPS`, and `K.chunk` is edit 5's 32. So
#   is `K.spacing`, the steps between saved states, except that it doubles for large $N$ and for 1.
# - [`Sizes`](kernels/mamba_kernels/selective/fused/arguments.py#Sizes) has `dim`, `L` and the
#   length of a piece.
# - A [`Piece`](kernels/mamba_kernels/selective/fused/pieces.py#Piece) is this program's share of
#   the work, which `locate` gets from `tl.program_id`: your `d`, `real` and `sequence`, the steps
#   from `start` to `stop`, the sequence's first `slot` in the trail, and how many pieces come
#   `earlier` and `later`.
# - [`Summaries`](kernels/mamba_kernels/selective/fused/arguments.py#Summaries) holds edit 6's
#   summaries. `cross_pieces` takes a carry through them, in place of your call to `scan`.
#
# Its helpers are yours too, under other names. `memory.load` is `load`, `for_each_state` is `once`,
# and `scan_tile` is `loop_forward`. A `projection` is $B$ or $C$ (of which each `group` of channels
# may have its own), a `boundary` is the first or last state, `skip` is $D$, and the `drive` is
# $\Delta u$. Here is one tile, going forward.

# %% tags=["hide-input"]
source("selective/fused/forward_kernels.py", "load_and_discretize", "forward_tile")

# %% [markdown]
# And here is the walk, in which you can find edits 4, 5 and 6. (`sequences`, `first_block` and
# `blocks` only tell `locate` how the grid is numbered, and `do_not_specialize` stops new values of
# them from compiling new kernels.)

# %% tags=["hide-input"]
source("selective/fused/forward_kernels.py", "forward_kernel")

# %% [markdown]
# The walk back has two more bundles.
# [`GradientBuffers`](kernels/mamba_kernels/selective/fused/arguments.py#GradientBuffers) is your
# `du_ptr` to `dbias_ptr`, and
# [`Totals`](kernels/mamba_kernels/selective/fused/backward_kernels.py#Totals) your running `dA`,
# `dD` and `dbias`.
# [`backward_tile`](kernels/mamba_kernels/selective/fused/backward_kernels.py#backward_tile) is rung
# 8's three stages. This pass can split time as well, with the carry going the other way.

# %% tags=["hide-input"]
source("selective/fused/backward_kernels.py", "backward_kernel")

# %% tags=["needs-triton"]
if have_triton():
    leaves = [x.clone().requires_grad_() for x in on_device]
    out = selective_scan(*leaves, delta_softplus=True, method="triton")
    gradients = torch.autograd.grad(out, leaves, dout.to(DEVICE))
    check_each("our kernel gives all nine too", out, gradients, truth, true_gradients)

# %% [markdown]
# ## A second backward kernel
#
# That kernel's limit is not exponentials. It is talk: every $\Delta$ must reach all the threads
# that hold its states, and every sum must be gathered from them, through shared memory. And it
# loads each tile and takes its softplus twice, once to rebuild the states and once to use them.
# It has to, since Triton gives us no way to leave something in shared memory for later.
#
# **Gluon**, Triton's lower level, does. It also lets us [say which thread holds
# what](kernels/mamba_kernels/selective/fused/staged/layout.py#tile), where we had to coax. So [the
# second kernel](kernels/mamba_kernels/selective/fused/staged/backward.py#staged_backward_kernel)
# first sets a `Stage` in shared memory, with $\Delta$, the drive, $dy$, $B$ and $C$ for a whole
# chunk, and rebuilds edit 5's states there. A tile then has nothing to wait for, and can be just
# four steps long. That frees the registers for a thread to own eight recurrences, not four, so that
# more of each sum is done without talking. What is left for a tile is rung 8's three stages.

# %% tags=["hide-input"]
source("selective/fused/staged/backward.py", "backward_tile")

# %% [markdown]
# The arithmetic is the same, and all in fp32. But this kernel is cut to fit the shared memory of an
# H100 or H200, so the package [takes
# it](kernels/mamba_kernels/selective/fused/staged/plan.py#plan_staged) only there, and only for
# work that fills the card, as our layer does.
# ([Test](tests/selective/test_staged.py#test_it_matches_the_loop).)
#
# ## The whole table

# %% tags=["hide-input"]
for which in (FORWARD, BOTH):
    others = [timings.ms(name, which) for name in ("edit 5", "mamba-ssm")]
    holds("our kernel is the fastest", timings.ms("our kernel", which) < min(others))
gains = timings.gain("rung 8", "tree", BOTH), timings.gain("our kernel", "rung 8", BOTH)
holds("fusing and tuning are worth about as much", max(gains) < 1.5 * min(gains))
table.add("our kernel")

# %% [markdown]
# With the backward pass, the rungs gained a factor of
# {{ timings.gain("rung 8", "tree", BOTH):.1f }} over the tree, and all the memory. Your edits
# gained {{ timings.gain("edit 5", "rung 8", BOTH):.1f }}, and our kernel is another
# {{ timings.gain("our kernel", "edit 5", BOTH):.1f }} times as fast as edit 5. So counting bytes
# takes you half way, and the other half is knowing what each thread does.
#
# That last factor is more of the same, in parts that we have not timed separately. The second
# backward kernel gains little until a layer is wider than ours, so it is mostly these three.
#
# - **Sums.** `tl.sum` over eight threads shuffles every number three times, and the backward pass
#   has five sums across threads. Ours [deals the tile
#   afresh](kernels/mamba_kernels/selective/fused/layout.py#sum_over_channels), so that each sum
#   lies within one thread. Shared memory is dearer than one shuffle, but each number goes through
#   it only once, and several go at a time.
# - **The softplus** uses [a short
#   polynomial](kernels/mamba_kernels/selective/fused/math.py#softplus) in place of `tl.log`.
# - **Tiles** differ between the passes. The forward needs fewer registers, so it takes longer ones.
#   When no gradient is wanted, it leaves no trail.
#
# Going forward, it is still at {{ timings.gain("floor", "our kernel"):.1f }} times the floor. What
# did the count leave out? The softplus and the sigmoid use the exponential units three more times
# for each element, which makes 19 operations and not 16. And those units are busy only if they are
# fed. Each exponential comes with four other instructions, and with its share of loading and
# talking, while a processor can start only about eight in the time of one exponential. A floor
# assumes that everything overlaps perfectly. It tells you when to stop trying, not what you will
# get.
#
# ## Other lengths
#
# These charts come from another run, on one {{ results.hardware("lengths") }}. The loop and the
# chunks launch so many kernels that they time Python as much as the card, and they vary from run to
# run.

# %% tags=["hide-input"]
chart = charts.speed_by_length()
shows(chart, "ours is the fastest", lambda ms: ms.idxmin(axis=1) == "our kernel", "ms")
for name in ("our kernel", "mamba-ssm", "tree", "mambapy's tree"):
    shows(chart, f"{name} is linear", lambda ms, n=name: 0.9 < slope(ms[n].loc[1024:]) < 1.1, "ms")
figure(
    chart,
    caption="Our layer at other lengths. From 1K on, the lines of the fused kernels and of the "
    "trees are parallel: each is linear in L, and the contest is over the constant.",
    alt="Time against length on logarithmic axes, with a line for each method and peer.",
)

# %% tags=["hide-input"]
chart = charts.memory_by_length()
for name in ("loop", "tree", "log space", "mambapy's tree"):
    shows(chart, f"{name} is large", lambda gb, n=name: (gb[n] / gb["mamba-ssm"]).min() > 40, "GB")
for which, share in {BOTH: 1, FORWARD: 0.5}.items():
    shows(
        chart,
        f"ours needs {share} of mamba-ssm's memory",
        lambda gb, s=share: (gb["our kernel"] / gb["mamba-ssm"]).between(0.9 * s, 1.1 * s),
        "GB",
        where={"pass": [which]},
    )
figure(
    chart,
    caption="The methods that make (batch, dim, N, L) tensors lie far above the fused kernels. "
    "With the backward pass, our kernel's line lies on mamba-ssm's; forward only, it needs about "
    "half as much. A line ends where its method ran out of memory or time.",
    alt="Peak memory against sequence length for each method, on logarithmic axes.",
)

# %% [markdown]
# ## The paper's benchmark
#
# The paper times a single sequence with 1,024 channels. On an A100, it reports its kernel at 20 to
# 40 times the speed of an unfused parallel scan, and up to 7 times that of FlashAttention-2 at 32K
# tokens. To be fair to the unfused side we use a **tuned tree**, which is our tree [rewritten for
# speed](figures/measure/baselines.py#unfused_scan), still in plain PyTorch.
#
# At 32K, mamba-ssm is {{ results.paper_speedup("unfused", of="mamba-ssm"):.0f }} times as fast as
# the tuned tree, and {{ results.paper_speedup("attention", of="mamba-ssm"):.0f }} times as fast as
# attention. Our kernel, which has to split so few rows, is
# {{ results.paper_speedup("unfused"):.0f }} and {{ results.paper_speedup("attention"):.0f }} times
# as fast. `torch.compile` fuses some of the tuned tree by itself, and we are
# {{ results.paper_speedup("unfused, compiled"):.0f }} times as fast as that.

# %% tags=["hide-input"]
chart = charts.paper_benchmark()
shows(chart, "attention is quadratic", lambda ms: slope(ms["attention"].loc[8192:]) > 1.9, "ms")
shows(chart, "our kernel is linear", lambda ms: slope(ms["our kernel"].loc[8192:]) < 1.1, "ms")
shows(
    chart, "attention loses from 2K", lambda ms: ms.loc[2048:].idxmin(axis=1) == "our kernel", "ms"
)
figure(
    chart,
    caption="The paper's setting, measured again. On long sequences attention's line is twice as "
    "steep as our kernel's, because its cost is quadratic. On short ones fixed costs take over, "
    "and it is only from 2K that our kernel is clear of it.",
    alt="Time against length from 512 to half a million tokens, for fused scans, unfused "
    "scans and attention.",
)

# %% [markdown]
# ## Where we lose

# %% tags=["hide"]
survey = results.tables(kernels_alone=True).against_peer().sort_values("speedup")
closest = survey.iloc[0]
holds("the closest is a small one", closest["group"] == "small")

# %% [markdown]
# In the GPU's time, we win {{ (survey["speedup"] > 1).sum() }} of the {{ len(survey) }} cases in
# our survey of shapes. The closest is {{ closest["shape"] }}, too small to fill the card. There
# we are only {{ closest["speedup"]:.2f }} times as fast as mamba-ssm.
#
# But a small scan is mostly Python. At (1, 1536, 128) the GPU's time is
# {{ results.small_scan_us(kernels_alone=True):.0f }} µs, and yet a call takes
# {{ results.small_scan_us():.0f }} µs by the clock on the wall, to mamba-ssm's
# {{ results.small_scan_us("mamba-ssm"):.0f }} µs. If every call has a new length, we lose. We will
# [come back to that](#two-clocks).
#
# The first call also compiles, which took up to {{ results.first_call_s():.0f }} s. And the kernels
# are compiled in our tests for Colab's T4, for an A100 and for AMD's MI300, but we have never run
# them on any of those. [The benchmarks page](site/pages/benchmarks.md) has every shape.

# %% [markdown] tags=["remember"]
# The kernel that you import is rung 8 with your edits and a few more, and its arguments in bundles.
# ([Code](kernels/mamba_kernels/selective/fused/forward_kernels.py#forward_kernel),
# [test](tests/selective/test_fused.py#test_every_tile_matches_the_loop).)

# %% [markdown] page="block" nav="The block, trained"
# # The Mamba block, trained
#
# *We chose the dips by hand. Can a model learn to skip the tea?*
#
# First the scan needs a home. A Mamba **block** (no relation to a GPU's) projects each token to two
# vectors, each twice as wide. One goes through a short convolution over the last four steps, so
# that each position knows its neighbours, and becomes $u$. The other is $z$. The scan mixes along
# time, and a last projection mixes the channels back down. A language model is a stack of these
# blocks, with a normalisation before each and a residual connection round it, and nothing else: no
# attention, and no separate MLP.

# %% tags=["hide-input"]
figure(
    block.mamba_block(),
    caption="The block. Selection is the small orange detour, where u chooses its own Δ, B and "
    "C. Everything inside the blue frame is the kernel that you have just read.",
    alt="Tokens are projected into two branches. One is convolved and scanned, with "
    "parameters projected from itself, then multiplied by the other and projected out.",
)

# %% [markdown]
# The package's [`Mamba`](kernels/mamba_kernels/nn/block.py#Mamba) also handles generation,
# fine-tuning and packed sequences. To see that there is nothing more to its mathematics, we borrow
# its weights and write it in seven lines, around our own plain loop.

# %%
from mamba_kernels.nn import Mamba


def block_by_hand(m, sequence):  # (batch, L, d_model)
    x, z = m.in_proj(sequence).mT.chunk(2, dim=1)  # each (batch, dim, L)
    u = F.silu(m.conv1d(x)[..., : x.shape[-1]])  # trimmed, so that it sees only the past
    narrow, B, C = m.x_proj(u.mT).mT.split([m.dt_rank, m.d_state, m.d_state], dim=1)  # selection
    delta = m.dt_proj.weight @ narrow
    A = -m.A_log.exp()
    out = selective_loop(u, delta, A, B, C, m.D, z, delta_bias=m.dt_proj.bias)
    return m.out_proj(out.mT)


torch.manual_seed(0)
mamba, sequence = Mamba(d_model=16), torch.randn(1, 12, 16)
check("seven lines are the whole block", block_by_hand(mamba, sequence), mamba(sequence))

# %% [markdown] tags=["aside"]
# **Why is $\Delta$ low rank?**
#
# `x_proj` squeezes $u$ down to a few numbers, and `dt_proj` spreads those over the channels. A full
# matrix for our layer would have $1536^2$, or 2.4 million, weights; through a rank of 48 it has
# 147,000. And little is lost. Whether a token is worth reading is mostly a fact about the token, on
# which the channels should agree. The paper starts from rank 1 for just that reason.

# %% [markdown] tags=["aside"]
# **Why the inverse softplus at initialisation?**
#
# With a bias of zero, every channel would start at $\Delta = \operatorname{softplus}(0) = 0.69$,
# and even its slowest state would lose half its contents at every step. Very little gradient would
# reach back far enough to teach it otherwise. So each channel draws the $\Delta$ that we *want*,
# log-uniformly between 0.001 and 0.1, and its bias is set to $\log(e^\Delta - 1)$, which the
# softplus turns back into $\Delta$. In the same spirit, the block stores the logarithm of $-A$, so
# that $A$ can never turn positive.

# %% [markdown]
# A block can run a whole sequence through the scan, for training, or take one step at a time from a
# carried state, for generating. They had better be the same function.

# %%
with torch.no_grad():
    state = mamba.allocate_inference_cache(batch_size=1)
    one_by_one = [mamba.step(token, *state)[0] for token in sequence.split(1, dim=1)]
    check("twelve steps give what one scan does", torch.cat(one_by_one, dim=1), mamba(sequence))

# %% [markdown]
# In training, the block [carries recomputation
# further](kernels/mamba_kernels/nn/recompute.py#Recomputed), and makes $u$, $\Delta$ and the scan's
# output again in the backward pass. It keeps {{ results.kept_bytes():.1f }} bytes for each token
# and model dimension; the paper gives 16 for its block, and 32 for an attention layer with its MLP.
#
# ## Selective copying
#
# This task from the paper is our row of cups, in tokens. A few data tokens are scattered at random
# among noise. At the end, markers ask the model to repeat the data, in order. No single fixed
# filter can do it, because the gaps are different every time.
#
# The next cell trains two small blocks from scratch, for 600 steps, on a very small version: 3 data
# tokens among 24. That takes a CPU about half a minute.

# %% tags=["slow"]
from figures.experiments.selective_copying import train_live

run = train_live()
holds("the model has learned the task", run.history["accuracy"].iloc[-1] > 0.9)

# %% tags=["hide-input"]
figure(
    charts.selective_copying(run.history),
    caption="The model that was trained just now. It ends by recalling "
    f"{run.history['accuracy'].iloc[-1]:.0%} of the data tokens.",
    alt="The share of tokens recalled, against the training step.",
)

# %% [markdown]
# Nobody told it about dips. So let us give it one more sequence, and look at the $\Delta$ that each
# of its channels chooses.

# %%
from figures.experiments.selective_copying import accuracy, channels_that_skip, draw

trained = run.models["selective"]
example = torch.tensor([0, 0, 9, *[0] * 7, 5, *[0] * 6, 12, *[0] * 6, 1, 1, 1], device=DEVICE)
print("for 9, 5 and 12, the model answers", trained(example[None])[0, -3:].argmax(-1).tolist())

# %% tags=["hide-input"]
skipping = channels_that_skip(trained, example)
holds("some channels skip the noise", sum(skipping) > 0)
figure(
    block.steps_by_channel(trained, example),
    caption="The dips that the model has learned: the stronger the colour, the longer the dip. "
    "Look near the top for channels that stay shut through the noise, and open as the "
    "convolution delivers each data token, up to three steps after it. "
    f"There are {skipping[0]} in layer 0, and {skipping[1] or 'none'} in layer 1.",
    alt="Two heat maps of step size, channels by tokens, one for each layer. Some channels "
    "are blank except for a stripe near each data token.",
)

# %% [markdown]
# There is our thermometer, skipping the tea. But a trained model is less tidy than a story, and
# each machine's differs. Other channels may do just the opposite, with long dips in the noise.

# %% [markdown] tags=["exercise"]
# Freeze $\Delta$ in the model that we have just trained, by zeroing the weights of `dt_proj` so
# that only the bias is left. What happens? Would a model that was *trained* with $\Delta$, $B$ and
# $C$ all fixed do any better? It would still have its convolution, and its multiplication by
# $\operatorname{silu}(z)$.

# %% [markdown] tags=["answer"]
# It loses much of what it had learned, as the cell below shows. A model trained without selection
# gets most of the way, as the next figure shows, because it can still mute the noise by making
# $u$ zero there. What it cannot do is stop the clock. Its states decay through every gap, so they
# record how long ago a token came, and it has to work out the order from that. To watch both learn,
# run `train_live(control=True)`.

# %% tags=["answer"]
from copy import deepcopy

frozen = deepcopy(trained)
for layer in frozen.backbone.layers:
    torch.nn.init.zeros_(layer.mixer.dt_proj.weight)

torch.manual_seed(0)
before, after = (accuracy(m, lambda: draw(512, 24, 3, DEVICE), 1) for m in (trained, frozen))
print(f"as trained: {before:.0%}; with delta frozen: {after:.0%}")
holds("it loses much of what it had learned", after < 0.8 * before)

# %% tags=["hide"]
copying = results.load("selective_copying").iloc[0]

# %% [markdown]
# For a fair test of selection, we trained two larger models on a GPU, to recall
# {{ copying["recall"] }} tokens among {{ copying["length"] }}. One is selective, and the other has
# fixed $\Delta$, $B$ and $C$. They end at {{ results.copying_accuracy():.1% }} and
# {{ results.copying_accuracy("fixed"):.1% }}. So at this small size, a model can get most of the
# way without selection. The paper's task has 16 tokens among 4,096, and there it reports 99.8%
# against 56.4%.

# %% tags=["hide-input"]
chart = charts.selective_copying()
curves = {"y": "accuracy", "x": "step", "lines": "model"}
shows(chart, "selection learns sooner", lambda y: y["selective"] > y["fixed"], **curves)
shows(chart, "the fixed model gets most of the way", lambda y: y["fixed"].max() > 0.9, **curves)
holds("the selective model all but stops making mistakes", results.copying_accuracy() > 0.999)
figure(
    chart,
    caption="The same block with and without selection, on the larger task. The selective model "
    "learns sooner, and it all but stops making mistakes.",
    alt="The share of tokens recalled against the training step, for a selective model and "
    "a fixed one.",
)

# %% tags=["hide-input"]
chart = charts.learned_delta()
for setting, rows in states(chart):
    delta = rows.set_index("position")["delta"]
    if setting["layer"].startswith("fixed"):
        holds("the fixed model's Δ is level", delta.nunique() == 1)
    else:
        lows = [delta.loc[t : t + 3].min() for t in rows.query("kind == 'data'")["position"]]
        holds("Δ falls at or after every data token", max(lows) < 0.5 * delta.median())
figure(
    chart,
    caption="One sample through the larger models. The selective one reacts to every data token, "
    "but its mean Δ falls there or just after, because some channels take long dips in the "
    "noise. An average can hide the channels that skip. The fixed model's Δ is level.",
    alt="The mean step size at each position is level through the noise, and drops for a few "
    "steps at each of eight data tokens.",
)

# %% [markdown]
# ## Far past the training length
#
# A skipped token leaves the state exactly as it was. So a model that has really learned to skip
# should not care how many tokens it skips. The **induction heads** task tests that. A special token
# appears once, somewhere in a random sequence, and again at the end, where the model must say what
# followed it the first time.

# %% tags=["hide"]
induction = results.induction_accuracy()
training = results.load("induction_heads_training")
plain_reach = training.loc[training["penalty"] == 0, "reach"].max()
our_penalty = ""
if (training["penalty"] > 0).any():
    our_penalty = (
        f" Plain training passed those checks up to {plain_reach:,d} tokens at best, since at "
        "length 256 a tiny Δ is as good as zero. So we ended with a small penalty on log Δ, "
        "to close the leak."
    )

# %% [markdown]
# We trained a two-layer model on our kernel at length 256, and tested it on sequences of up to
# {{ induction.index.max():,d }} tokens. Its lowest score, at any length, is
# {{ induction.min():.0% }}. The paper reports 100% throughout, while none of the other models that
# it tried went beyond twice its training length.
#
# Our recipe is not quite the paper's. We trained for far fewer steps, and although every gradient
# came from length 256, we used longer sequences to choose when to stop.{{ our_penalty }}

# %% tags=["hide-input"]
figure(
    charts.induction_heads(),
    caption="Accuracy against the length of the test sequence. Everything to the right of the "
    "dashed line is longer than the sequences that the model was trained on.",
    alt="Accuracy on induction heads for test lengths from 64 to about a million, with the "
    "training length marked.",
)

# %% [markdown] tags=["remember"]
# The block is projections and a short convolution round one scan. Selection is learned, and it lets
# a memory last for as many tokens as the model chooses to skip.
# ([Code](kernels/mamba_kernels/nn/block.py#Mamba),
# [test](tests/nn/test_block.py#test_any_block_matches_the_loop), [manual](site/pages/model.md).)

# %% [markdown] page="stack" nav="A faster model"
# # A faster model
#
# *Nobody runs a scan by itself. How much of our lead is left in a whole model?*

# %% tags=["hide"]
step_ms = results.step_profile()
scan_share = step_ms.loc["scan", "mamba-ssm"] / step_ms["mamba-ssm"].sum()
scan_gain = step_ms.loc["scan", "mamba-ssm"] / step_ms.loc["scan", "ours"]
from_the_scan = 1 / (1 - scan_share + scan_share / scan_gain)
holds("the model gains more than its scan could give", results.model_speedup() > from_the_scan)

# %% [markdown]
# Take the smallest released Mamba, which is our layer 24 times over, with 130M weights. Its rival
# is mamba-ssm as people really run it: its own model, with its own kernels for the convolution and
# the norms as well. The scan is {{ scan_share:.0% }} of that model's training step. Ours is
# {{ scan_gain:.1f }} times as fast there, so by itself it would make the step only
# {{ from_the_scan:.2f }} times as fast. For more, we must take our counting to everything else.

# %% tags=["hide-input"]
ratio = step_ms["ours"] / step_ms["mamba-ssm"]
holds("the products take as long as ever", 0.8 < ratio["matrix products"] < 1.2)
holds("these three shrink", ratio[["norms", "loss", "casts, copies and the rest"]] < 0.9)
figure(
    charts.step_profile(),
    caption="One training step, kernel by kernel. The matrix products take about as long as ever. "
    "Besides the scan, the saving is in the norms, the loss and the copies, which mostly move "
    "bytes. The bars for all logits are explained next.",
    alt="Bars of GPU time for each part of a training step, for mamba-ssm, for our model with "
    "all its logits, and for our model.",
)

# %% [markdown]
# ## The loss need not hold the logits
#
# The model ends by giving each of 50,000 words a score, or **logit**, at each of our 16,384 steps.
# That is 3.3 GB in fp32, twice the size of our layer's states, which we took such trouble not to
# store. And it is the same story: a huge tensor is made from thin ones, and at once summed away.
#
# So make it in chunks. This time there is nothing to recompute, because the loss comes last. The
# gradient of a row of logits is its softmax, less 1 at the right word, and we know that as soon as
# we have the row. Each chunk can do its backward pass on the spot, and be forgotten.


# %%
def loss_in_chunks(hidden, weight, targets, chunk):
    # hidden: (steps, d_model). weight: (words, d_model). targets: (steps,).
    loss, dhidden, dweight = 0, [], 0
    for x, target in zip(hidden.split(chunk), targets.split(chunk), strict=True):
        logits = x @ weight.T  # (chunk, words), and never (steps, words)
        loss += F.cross_entropy(logits, target, reduction="sum")
        dlogits = logits.softmax(-1) - F.one_hot(target, len(weight))
        dhidden.append(dlogits @ weight)
        dweight += dlogits.T @ x
    return loss, torch.cat(dhidden), dweight


torch.manual_seed(0)
hidden, weight, targets = torch.randn(37, 8), torch.randn(100, 8), torch.randint(100, (37,))
found = loss_in_chunks(hidden, weight, targets, chunk=16)

leaves = hidden.requires_grad_(), weight.requires_grad_()
loss = F.cross_entropy(hidden @ weight.T, targets, reduction="sum")
wanted = loss, *torch.autograd.grad(loss, leaves)
for name, got, want in zip(["the loss", "dhidden", "dweight"], found, wanted, strict=True):
    check(f"{name}, in chunks", got, want)

# %% [markdown]
# The package [does this](kernels/mamba_kernels/nn/head.py#summed_loss) when you pass `labels=`,
# with one kernel for the loop's middle lines. A step then needs {{ results.model_memory():.0% }}
# of mamba-ssm's memory, and is {{ results.model_speedup():.2f }} times as fast. The trick would
# work in any language model, theirs included. With all the logits, we are
# {{ results.model_speedup(of="ours, all logits"):.2f }} times as fast.
#
# ## Two clocks
#
# Our kernels' times have all been **GPU time**, from a kernel's start to its end. But you wait by
# the **wall clock**. Python only puts each launch in a queue, and runs on while the GPU works
# through it. So we have another pair of speed limits, and the wall clock shows the slower: the GPU
# running kernels, or the CPU asking for them.

# %% tags=["hide-input"]
clocks = pd.DataFrame(
    {
        "Training step": f"{shape}, {who}",
        "Launches": f"{results.model_launches(work, who):,.0f}",
        "GPU ms": results.model_gpu_ms(work, who),
        "Wall ms": results.model_ms(work, who),
    }
    for work, shape in {"train": "8 × 2,048", "train small": "2 × 512"}.items()
    for who in ("mamba-ssm", "ours")
)
busy = clocks["GPU ms"] / clocks["Wall ms"]
holds("the clocks agree on the large step", busy[:2] > 0.85)
holds("the GPU mostly waits in the small one", busy[2:] < 0.6)
show_table(clocks, f"The 130M model, on one {results.hardware('model')}.")

# %% [markdown]
# With a sixteenth of the tokens most of the launches remain. The wall clock falls far less than the
# work does, and the GPU spends much of the step waiting for Python. A faster kernel is then worth
# nothing, and only less Python helps. So our block is [one
# `autograd.Function`](kernels/mamba_kernels/nn/whole/node.py#Whole) from end to end. And the scan,
# which takes {{ results.planning_us():.0f }} µs to choose its tiles and gather its arguments, does
# so once for each shape, and then plays its launches back in {{ results.host_us():.0f }} µs.

# %% [markdown] tags=["exercise"]
# To generate one token for one sequence, the model must read each of its weights once, in bf16, and
# does little else. What is the floor? Even if Python took only 10 µs for a launch, how many
# launches would take as long?

# %% tags=["hide"]
token_floor_ms = 1000 * 2 * 130e6 / timings.bytes_a_second()
holds("it is fewer than one for each layer", token_floor_ms / 0.010 < 24)

# %% [markdown] tags=["answer"]
# 260 MB take {{ token_floor_ms:.2f }} ms. That is about {{ token_floor_ms / 0.010:.0f }} launches,
# for a model with 24 layers.

# %% [markdown]
# ## Generating is a matter of launches
#
# With one token there is no scan left, only one turn of the loop, and every kernel is tiny.
# Launched from Python, a token takes mamba-ssm
# {{ results.token_ms("generate 1 no graph", "mamba-ssm"):.0f }} ms. A **CUDA graph** records the
# launches once, and replays them with no Python at all, which brings that down to
# {{ results.token_ms("generate 1", "mamba-ssm"):.2f }} ms. It suits Mamba well, since the state
# never changes its size or its place.
#
# But even in a graph, each kernel takes microseconds to start and finish, and mamba-ssm's token has
# {{ results.model_launches("generate 1", "mamba-ssm"):.0f }} of them. So we fuse again, this time
# to save launches, not bytes. A kernel has to end only where the next stage needs results from all
# its programs, which leaves [four for each layer](kernels/mamba_kernels/nn/fused_step.py#Layer):
# three projections and the recurrence. The norm, the convolution and the rest ride along. And on
# recent cards each [starts early](kernels/mamba_kernels/decode/fused/overlap.py#wait_for_input), to
# fetch its weights while the one before it finishes. Our token has
# {{ results.model_launches("generate 1"):.0f }} launches and takes {{ results.token_ms():.2f }} ms,
# which is still {{ results.token_ms() / token_floor_ms:.0f }} times the floor.

# %% tags=["hide-input"]
launches = [results.model_launches("generate 1", who) for who in ("ours", "mamba-ssm")]
holds("a token is four launches a layer, and a few more", 4 * 24 <= launches[0] < 5 * 24)
holds("that is far fewer than mamba-ssm's", launches[0] < launches[1] / 2)
graphed, eager = (results.token_ms(f"generate 1{x}", "mamba-ssm") for x in ("", " no graph"))
holds("a graph removes most of the time", graphed < eager / 4)
figure(
    charts.model_benchmark(),
    caption="What it all comes to, by the wall clock. Both sides generate through a CUDA graph, "
    "unless it says otherwise. The small orange lines show how much the timings varied, and the "
    "menu has other models.",
    alt="Bars of our speed-up over mamba-ssm's whole model, in training, reading a prompt and "
    "generating.",
)

# %% tags=["hide"]
learning_gaps = [results.span(gaps) for gaps in results.tables().learning_gaps("130M")]

# %% [markdown]
# ## Does it still learn?
#
# We have regrouped nearly every sum in the model, and each rounds differently. So we trained both
# models from the same weights, on the same text. Their losses cannot agree exactly, for mamba-ssm's
# do not even agree with themselves: its atomic additions arrive in a new order each time. That
# gives us a yardstick. Over 300 steps, two of its curves differ by {{ learning_gaps[1] }} nats
# (root mean square). Our one run differs from its runs by {{ learning_gaps[0] }}.

# %% tags=["hide-input"]
holds("the curves lie on each other", results.learning_gap() < 0.01 * results.final_loss())
figure(
    charts.learning_curves(),
    caption="The runs of both models, whose losses lie on each other. Subtract mamba-ssm's mean "
    "to see how they differ.",
    alt="The training loss falls along the same curve for our model and for mamba-ssm's.",
)

# %% [markdown] tags=["remember"]
# Time what people wait for. A step with many tokens is bound by bytes and arithmetic, and one with
# few by launches. Fusion saves both. ([Code](kernels/mamba_kernels/nn/head.py#summed_loss), [all
# the benchmarks](site/pages/benchmarks.md).)

# %% [markdown] page="matrices" nav="Mamba-2"
# # Mamba-2: the scan as matrix products
#
# *Our floor is set by exponentials, one for every state. Can we lower the floor itself?*
#
# Most of a modern GPU's arithmetic is in its **tensor cores**, which do nothing but multiply
# matrices. On an H100 they are about fifteen times as fast as the ordinary units, by [the figures
# of Mamba-2's authors](https://tridao.me/blog/2024/mamba2-part3-algorithm/), Tri Dao and Albert Gu.
# To use them we need a matrix, and we have had one since [the second
# chapter](#convolution-until-selection). The influence matrix $M$ says how much of token $s$ is
# left at step $t$:
#
# $$
# {\color{#2589cc} h} = {\color{#d98e00} M} \, {\color{#009e73} b},
# \qquad {\color{#d98e00} M_{ts}} = a_t \, a_{t-1} \cdots a_{s+1}
# $$
#
# The trouble is that every state of every channel has its own gates, and so its own $M$. Building a
# matrix to use it once is no bargain.
#
# ## One gate for a whole head
#
# Mamba-2 makes them share. It groups the channels into **heads** of $P$, usually 64, and gives each
# head a single $A$ and a single $\Delta_t$. All of a head's $N \times P$ states now have the same
# gate, so $M$ comes out of the sum over states:
#
# $$
# \begin{aligned}
# y_t &= \sum_n C_{t,n} \sum_{s \le t} {\color{#d98e00} M_{ts}} \, \Delta_s B_{s,n} u_s \\
# &= \sum_{s \le t} {\color{#d98e00} M_{ts}} \, (C_t \cdot B_s) \, \Delta_s u_s
# \end{aligned}
# $$
#
# The states have vanished. Read $C$ as queries, $B$ as keys and the drive $\Delta u$ as values:
# this is attention, with no softmax, and with a causal mask that fades. Let us check it against our
# loop, with the gates tied. Time now comes before the channels, so that each step is a row of a
# matrix. And we make $M$ in [log space](#log-space): it is $\exp(\ell_t - \ell_s)$, where $\ell$ is
# the running sum of $\Delta A$.


# %%
def tied_loop(u, delta, A, B, C):
    # u: (batch, L, heads, P). delta: (batch, L, heads). A: (heads,). B, C: (batch, L, N).
    h, read = 0, []
    for t in range(u.shape[1]):
        a = torch.exp(delta[:, t] * A)[:, :, None, None]  # one gate for each head
        b = B[:, t, None, :, None] * (delta[:, t, :, None] * u[:, t])[:, :, None, :]
        h = a * h + b  # (batch, heads, N, P)
        read.append((C[:, t, None, :, None] * h).sum(2))
    return torch.stack(read, dim=1)


torch.manual_seed(0)
u, delta, A = torch.randn(2, 150, 3, 16), 0.1 * torch.rand(2, 150, 3), -torch.tensor([0.1, 1, 4])
B, C = torch.randn(2, 2, 150, 16)
tied_sample = u, delta, A, B, C
tied_truth = tied_loop(*(x.double() for x in tied_sample))

u, delta, A, B, C = u[0, :, 0], delta[0, :, 0], A[0], B[0], C[0]  # one head of one sequence
log_kept = (delta * A).cumsum(0)  # ℓ
M = torch.exp(log_kept[:, None] - log_kept).tril()  # (L, L)
attention = M * (C @ B.T)
check("the tied scan is attention", attention @ (delta[:, None] * u), tied_truth[0, :, 0])

# %% [markdown]
# ## Blocks
#
# That matrix costs $L^2$, as attention does. But almost all of it is redundant. Cut time into
# chunks, and take a step $t$ in the chunk that starts at $c$. Any token from before the chunk has
# to cross that boundary, so its weight splits in two:
#
# $$
# {\color{#d98e00} M_{ts}} = \underbrace{a_t \cdots a_c}_{\text{kept}} \;
# \underbrace{a_{c-1} \cdots a_{s+1}}_{\text{share of the carry}}
# $$
#
# One factor depends only on $t$, and the other only on $s$. So the whole block of $M$ to the left
# of the diagonal is a column times a row, and we need never build it. The row makes the carry, and
# the column hands it out.

# %% tags=["hide-input"]
figure(
    influence.blocks(gates, tokens),
    caption="The influence matrix of the eight cups. Choose a step: only its chunk's blue "
    "triangle has to be built. Every orange weight is the number at the end of its row, times the "
    "number at the foot of its column. Chunks of 1 are the loop, and one chunk of 8 is attention.",
    alt="A triangular matrix of fractions. A small triangle on the diagonal and the block to its "
    "left are picked out, with the block's two factors in the margins.",
)

# %% [markdown]
# This is our [chunked scan](#chunks-and-carries) again, with a matrix product wherever it had a
# loop. For a chunk of $Q$ steps, let $X = \Delta u$ be its drive, of shape $(Q, P)$. $B$ and $C$
# are $(Q, N)$, the carry $h$ is $(N, P)$, and $M$ is now only the $(Q, Q)$ triangle. With $\circ$
# for the elementwise product,
#
# $$
# \begin{aligned}
# y &= ({\color{#d98e00} M} \circ (C B^\top)) \, X && \text{from zero} \\
# &\quad + \text{kept} \circ (C {\color{#2589cc} h}) && \text{finish} \\
# {\color{#2589cc} h} &\leftarrow \text{kept}_{Q-1} \, {\color{#2589cc} h}
# + B^\top (\text{share} \circ X) && \text{summarise}
# \end{aligned}
# $$
#
# Here "kept" and "share" scale each step's row. The last line makes the *next* carry: the old one,
# shrunk by the whole chunk, plus each of this chunk's tokens in its share, which is the last row of
# $M$. That is four products, and we make the states of only one step in $Q$.

# %% [markdown] tags=["exercise"]
# **Puzzle 11: from zero.** Compute $y = (M \circ (C B^\top)) X$, with $X = \Delta u$, for a
# sequence that fits in one chunk. Make $M$ from $\ell$; Triton has no `tril`. `tl.trans` transposes
# a tile, and `tl.dot(x, y, input_precision="ieee")` multiplies two. (Without that argument, tensor
# cores may round fp32 to three digits.) Mind the exponents above the diagonal: are they small?


# %% tags=["needs-triton"]
@triton.jit
def my_from_zero(
    u_ptr, delta_ptr, A_ptr, B_ptr, C_ptr, y_ptr,
    L, N: tl.constexpr, P: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    # One head, and L <= STEPS. u, y: (L, P). delta: (L,). A: (1,). B, C: (L, N).
    t, n, p = tl.arange(0, STEPS), tl.arange(0, N), tl.arange(0, P)
    ...  # load
    M = ...  # (STEPS, STEPS)
    ...  # two products, and store


attempt("from_zero", my_from_zero)

# %% [markdown] tags=["answer"]
# No: they are positive, and may overflow. Multiplying by a mask would then give zero times
# infinity, so choose with `tl.where`.

# %% tags=["answer", "hide-input"]
solution("from_zero")

# %% [markdown]
# ## Rung 9: four products
#
# Add the carry, and walk. A program takes one head of one sequence. Tensor cores are at their
# fastest on half precision, so `dot` narrows its operands to the inputs' type. Its sums, and the
# carry, stay in fp32. $N$, $P$ and `STEPS` must be powers of two, and at least 16.


# %% tags=["needs-triton"]
@triton.jit
def dot(x, y, dtype: tl.constexpr):
    return tl.dot(x.to(dtype), y.to(dtype), input_precision="ieee")


@triton.jit
def mamba2_kernel(
    u_ptr, delta_ptr, A_ptr, B_ptr, C_ptr, y_ptr,
    L: tl.constexpr, N: tl.constexpr, P: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    head, sequence = tl.program_id(0), tl.program_id(1)
    i, n, p = tl.arange(0, STEPS), tl.arange(0, N), tl.arange(0, P)
    A, carry = tl.load(A_ptr + head), tl.zeros((N, P), tl.float32)
    for start in range(0, L, STEPS):
        t, inside = sequence * L + start + i, start + i < L
        own, rows = t * tl.num_programs(0) + head, inside[:, None]
        delta = load(delta_ptr + own, inside)  # (STEPS,)
        u = tl.load(u_ptr + own[:, None] * P + p, mask=rows, other=0.0)  # (STEPS, P)
        B = tl.load(B_ptr + t[:, None] * N + n, mask=rows, other=0.0)  # (STEPS, N)
        C = tl.load(C_ptr + t[:, None] * N + n, mask=rows, other=0.0)

        log_kept, log_whole = tl.cumsum(delta * A, axis=0), tl.sum(delta * A, axis=0)
        M = tl.where(i[:, None] >= i, tl.exp(log_kept[:, None] - log_kept), 0.0)
        kept, share = tl.exp(log_kept)[:, None], tl.exp(log_whole - log_kept)[:, None]
        X = delta[:, None] * u

        y = dot(M * dot(C, tl.trans(B), u.dtype), X, u.dtype)  # from zero
        y += kept * dot(C, carry, u.dtype)  # finish
        carry = tl.exp(log_whole) * carry + dot(tl.trans(B), share * X, u.dtype)  # summarise
        tl.store(y_ptr + own[:, None] * P + p, y, mask=rows)


def mamba2_forward(u, delta, A, B, C):
    (batch, L, heads, P), N = u.shape, B.shape[-1]
    inputs = [x.contiguous() for x in (u, delta, A, B, C)]
    y = torch.empty_like(inputs[0])
    mamba2_kernel[heads, batch](*inputs, y, L, N, P, STEPS=64, num_stages=2)
    return y


if have_triton():
    y = guarded_launcher(mamba2_forward)(*(x.to(DEVICE) for x in tied_sample))
    check("rung 9 agrees with the loop, over three chunks", y, tied_truth)

# %% [markdown] tags=["exercise"]
# Rung 9 subtracts running sums of logarithms. Did that not [go wrong
# before](#third-failure-the-digits-cancel)? Find an input on which it does here.

# %% [markdown] tags=["answer"]
# The sums restart with each chunk, which was our cure. But one very long dip makes them large for
# the rest of its chunk, and the small dips after it are then rounded away.

# %% tags=["answer", "needs-triton"]
if have_triton():
    u, delta, A, B, C = (x.clone() for x in tied_sample)
    delta[:, 3], u[:, 3] = 1e5, 0.0  # a long dip in an empty cup, which only forgets
    y = guarded_launcher(mamba2_forward)(*(x.to(DEVICE) for x in (u, delta, A, B, C)))
    error = relative_error(y, tied_loop(*(x.double() for x in (u, delta, A, B, C))))
    print(f"with one long dip, rung 9's error is {error:.0e}")
    holds("the small dips are rounded away", error > 1e-4)

# %% [markdown]
# ## A new floor
#
# Count again, for one element of `u`. Tying the gates has all but removed the exponentials, so why
# not just fuse `tied_loop`? Because it still multiplies and adds twice for every state, $4N$
# operations, on the ordinary units. Rung 9 does *more* arithmetic. An $(I, J)$ matrix times a
# $(J, K)$ one takes $2IJK$ operations, which with $Q = P = 64$ comes to $6N + 128$, and one
# exponential. But it does them on tensor cores, where our {{ growth.card() }} reaches
# {{ growth.rates()["matmul"] / 1e12:.0f }} trillion a second. The ordinary units are rated at 67.


# %%
from figures.ladder import growth


def limits_ms(N, Q=64, P=64):  # for our layer's bare scan, with no D, z or softplus
    dim, rates = LAYER["dim"], growth.rates()
    ms = 1000 * LAYER["batch"] * dim * LAYER["L"]
    operations = 2 * (Q * N * Q + Q * Q * P + Q * N * P + N * Q * P) / (Q * P)  # 6 N + 128
    return {
        "Mamba-1: exponentials": ms * N / rates["exp2"],
        "tied loop: arithmetic": ms * 4 * N / 67e12,
        "Mamba-2: exponentials": ms * (Q / P) / rates["exp2"],
        "Mamba-2: products": ms * operations / rates["matmul"],
        "Mamba-2: bytes": ms * 2 * (2 + 1 / P + 2 * N / dim) / rates["bytes"],  # u, y; Δ; B, C
    }


limits = pd.DataFrame({f"N = {N}": limits_ms(N) for N in (16, 64, 256)})
limits.round(3)

# %% [markdown]
# *Predict:* Mamba-1's time doubles whenever $N$ does. Mamba-2's floor is set by bytes at first, so
# more states are free, until the products catch up, somewhere past $N = 64$. Here is our layer,
# as 24 heads of 64.

# %% tags=["hide-input"]
sizes = growth.measured().index
each = pd.DataFrame({N: limits_ms(N) for N in sizes}).T
tied = each.filter(like="Mamba-2")
floors = {"Mamba-1's floor": each["Mamba-1: exponentials"], "Mamba-2's floor": tied.max(axis=1)}
by_states = growth.measured().assign(**floors)
binding = tied.idxmax(axis=1)
holds("bytes set the floor to N = 64", binding.loc[:64] == "Mamba-2: bytes")
holds("and products in the end", binding[256] == "Mamba-2: products")
holds("Mamba-1's time doubles with N", 0.85 < slope(by_states["Mamba-1"]) < 1.25)
holds("Mamba-2 hardly notices N at first", slope(by_states["Mamba-2"].loc[:128]) < 0.4)
holds("Mamba-2 is the faster at every N", by_states["Mamba-2"] < by_states["Mamba-1"])
holds("128 states cost less than 16 did", by_states["Mamba-2"][128] < by_states["Mamba-1"][16])
holds("it trains faster", [growth.gain("Mamba-2", x, BOTH) > 1 for x in ("Mamba-1", "mamba-ssm")])
holds("Mamba-1 is near its floor", (by_states["Mamba-1"] / floors["Mamba-1's floor"]) < 2)
over_floor = by_states["Mamba-2"] / by_states["Mamba-2's floor"]
holds("Mamba-2 is well above its own", over_floor > 1.5)
rung_9_lag = (by_states["rung 9"] / by_states["Mamba-2"]).max()
holds("there is a jump", (by_states.loc[256] / by_states.loc[128])[["rung 9", "Mamba-2"]] > 1.4)
figure(
    growth.chart(by_states),
    caption="The forward pass as the state grows. Mamba-1 and Mamba-2 are the package's two "
    "kernels, and the broad bands are their floors. Every other line computes Mamba-2's scan.",
    alt="Time against N on logarithmic axes. Mamba-1's line and floor climb steadily. Mamba-2's "
    "lie far below, and climb slowly.",
)

# %% [markdown]
# Mamba-1 follows its floor up, and Mamba-2 hardly notices $N$ at first. Its 128 states cost less
# than Mamba-1's 16: {{ by_states["Mamba-2"][128]:.2f }} ms against
# {{ by_states["Mamba-1"][16]:.2f }}. Rung 9 takes at most {{ rung_9_lag:.1f }} times as long as the
# package's kernel.
#
# Two things we did not predict. Mamba-2 takes at least {{ over_floor.min():.1f }} times its floor,
# which supposes one huge product; we have small ones that wait for one another. And at $N = 256$
# there is a jump, as the tiles outgrow the chip.
#
# ## The kernel that you import
#
# [`mamba_chunk_scan_combined`](kernels/mamba_kernels/ssd/api.py#mamba_chunk_scan_combined) is rung
# 9 with manners, and here are its four products. `x` is our `u`, and $\Delta$ has moved into the
# weights: `between` is $M \Delta$, `read` is "kept", and `write` is "share" times $\Delta$.
# `product(a, b, c, K)` is `a @ b + c`, and `decay(total, 0.0)` is what the whole chunk keeps.
# `K.fine` asks for more digits, which only the backward pass needs.

# %% tags=["hide-input"]
source("ssd/fused/equations.py", "read_out", "advance")

# %% [markdown]
# The backward pass is once more a reversed scan, and calls these same two functions, with $B$ and
# $C$ exchanged. The kernel also splits time when heads are few, as edit 6 did. And for fp32 inputs
# it keeps $\ell$ in float64, so that a long dip does no harm. Forward and backward, at $N = 128$,
# it is {{ growth.gain("Mamba-2", "Mamba-1", BOTH):.0f }} times as fast as our Mamba-1 kernel, and
# {{ growth.gain("Mamba-2", "mamba-ssm", BOTH):.1f }} times as fast as mamba-ssm's own.
#
# ## What one gate gives up
#
# A Mamba-1 channel had [sixteen thermometers of different speeds](#more-than-one-thermometer), and
# chose its own dips. A Mamba-2 head has thousands, but they all leak at one rate, and go into every
# cup together. Our layer's 24,576 gates at each step have become 24. So a recent memory and an old
# one need different heads, and no channel can skip a token that the rest of its head reads.
#
# Does that matter? [The authors argue](https://tridao.me/blog/2024/mamba2-part1-model/) that a word
# worth ignoring can be ignored by the whole state at once. They found no harm in their experiments,
# and left the question open. The larger state has a price of its own, though. Generating takes one
# step at a time, with no chunk to multiply, and each step reads and writes all $N$ states.

# %% [markdown] tags=["remember"]
# Share one gate across a head, and a chunk of the scan becomes four matrix products. Exponentials
# no longer set the floor, and a large state is cheap.
# ([Code](kernels/mamba_kernels/ssd/api.py#mamba_chunk_scan_combined),
# [test](tests/ssd/test_ssd.py#test_matches_the_loop), [manual](site/pages/mamba2.md).)

# %% [markdown] page="devices" nav="Many devices"
# # One sequence, many devices
#
# *A human genome has three billion letters. What if one sequence does not fit on the card?*
#
# Giving each card a different sequence, as data parallelism does, is then no help. Give each a
# different *stretch* of the same one. A Mamba layer's projections and norms look at one step at a
# time, and will not notice. Its convolution needs only the three steps before the stretch, which
# are soon sent over. But the scan on the second card cannot start without the state from the first.
# If the cards simply take turns, we have more memory and no more speed.
#
# We have solved this twice already, for [threads](#chunks-and-carries) and for
# [programs](#edit-6-splitting-time). Call each card a **rank**. Every rank summarises its share
# from a zero state. All the ranks swap summaries, in one operation called an **all-gather**. Then
# each works out its own carry from those before it, and finishes.

# %% tags=["hide-input"]
figure(
    hardware.ranks(),
    caption="Four ranks share one sequence. Each turns its share into one summary, and gets a copy "
    "of all four. It needs the orange ones for its carry, and those on the other side of its own "
    "for the backward pass.",
    alt="A staircase of four shares of a sequence, one for each rank. Beside it, a grid of four "
    "summaries for each rank, with those below the diagonal filled in.",
)

# %% [markdown]
# Here are three ranks, played by a list. A summary is one step, $(a, b)$. Its gate $a$ comes from
# the total of $\Delta$, as in edit 6, and its $b$ is the last state of a scan from zero. `part`
# cuts our sample along time.


# %%
def summarise(share):
    _, from_zero = selective_scan(**share, delta_softplus=True, return_last_state=True)
    elapsed = F.softplus(share["delta"] + share["delta_bias"][:, None]).sum(-1)  # (batch, dim)
    return torch.exp(elapsed[..., None] * share["A"]), from_zero  # both (batch, dim, N)


def finish(share, earlier):
    carry = torch.zeros(*share["u"].shape[:2], share["A"].shape[1])
    for kept, from_zero in earlier:
        carry = kept * carry + from_zero
    return selective_scan(**share, delta_softplus=True, initial_state=carry)


shares = [part(slice(0, 20)), part(slice(20, 23)), part(slice(23, None))]
gathered = [summarise(share) for share in shares]  # all at once, and then the all-gather
outs = [finish(share, gathered[:rank]) for rank, share in enumerate(shares)]  # all at once
check("three ranks give one scan", torch.cat(outs, dim=-1), truth)

# %% [markdown] tags=["exercise"]
# A rank holds 131,072 steps of one sequence, with our layer's 1,536 channels and 16 states. How
# many bytes does it send, in fp32? And what must the ranks send in the backward pass?

# %% [markdown] tags=["answer"]
# Two numbers for each state: $2 \times 1536 \times 16 \times 4$ bytes, or 197 KB, however long its
# share. Its `u` alone is 400 MB, even in bf16. With attention, every rank would need the keys and
# values of all the steps before its own.
#
# [Backward is a reversed scan](#backward-is-a-reversed-scan), so it splits in the same way, and
# takes one more all-gather of the same size. A summary then holds the gradient that a rank's own
# outputs send back to its carry, and each rank combines those that come *after* it.

# %% [markdown]
# ## What it costs
#
# *Predict:* our `summarise` runs a whole scan. The package has a kernel for it, which like edit 6's
# computes every gate again, but reads out and stores nothing. So the forward pass should take well
# under twice as long as a plain scan of the same share. The backward pass is over twice the work,
# and its summary is no dearer, so together they should lose less.

# %% tags=["hide"]
one_rank, short_rank = devices.rank(), devices.rank(length=devices.SHORT)
forward_cost = devices.rank(which=FORWARD)["time"]
holds("backward dilutes the summaries", 1 < one_rank["time"] < forward_cost < 1.75)
holds("it needs no more memory", one_rank["memory"] < 1.01)
holds("a message is 197 KB", round(one_rank["message_bytes"] / 1e3) == 197)
holds("a short share pays dearly", short_rank["time"] > 2)

# %% [markdown]
# On one {{ results.hardware("distributed") }}, playing a rank with others on both sides, the share
# in the exercise takes {{ forward_cost:.2f }} times as long forward, and {{ one_rank["time"]:.2f }}
# times with backward, in the same memory. But with only 8,192 steps it takes
# {{ short_rank["time"]:.1f }} times as long with backward, since an exchange has a fixed cost in
# Python and launches. Short shares waste most of each card.
#
# We had just the one card, so what follows is arithmetic, and not a measurement. Suppose that each
# card passes summaries to the next, one hop at a time, until all have them, at
# {{ devices.assumptions() }}.

# %% tags=["hide-input"]
show_table(
    devices.estimate(),
    "One scan with backward, at 131,072 steps a card. Talk is the two all-gathers. The speed-up is "
    "against one imaginary card that holds it all. Not measured.",
)

# %% [markdown]
# The package's [`distributed.selective_scan`](site/pages/distributed.md) does this on
# `torch.distributed`, with a kernel for the summaries. Mamba-2's scan splits likewise, and so does
# the whole language model.

# %% [markdown] tags=["remember"]
# Summarise, scan the summaries, finish: for threads, for programs, and for cards. What crosses
# between cards is the size of a state, whatever the length.
# ([Code](kernels/mamba_kernels/distributed/crossing.py#Crossing),
# [test](tests/distributed/test_distributed.py#test_a_scan_matches_the_loop).)

# %% [markdown] page="in-jax" nav="In JAX"
# # The scan in JAX
#
# *JAX has a parallel scan built in, and a compiler that fuses. Did we need to write a kernel?*
#
# Readers of Sasha Rush's *Mamba: The Hard Way* [asked just
# that](https://github.com/srush/annotated-mamba/issues/1), and found that it was slow. We can see
# why, because JAX's compiler, **XLA**, will show us its work. (`jax.jit` hands it a whole
# function.) Here is the layer, with time as the first axis. `associative_scan` builds [a
# tree](#up-the-tree-and-down-again) out of any function that combines two steps, so we can hand it
# the `combine` of our own tree.


# %%
from figures.notebook import jax_on_the_cpu

jax = jax_on_the_cpu()  # None if there is no JAX. On the GPU, it would take most of the memory.


def jax_tree(u, delta, A, B, C):
    # u, delta: (L, batch, dim). A: (dim, N). B, C: (L, batch, N).
    a = jax.numpy.exp(delta[..., None] * A)  # (L, batch, dim, N)
    b = (delta * u)[..., None] * B[:, :, None]
    _, h = jax.lax.associative_scan(combine, (a, b))
    return (h * C[:, :, None]).sum(-1)


plain = [sample["u"], sample["delta"].abs(), sample["A"], sample["B"], sample["C"]]
if jax:
    y = jax.jit(jax_tree)(*(x.movedim(2, 0).numpy() if x.ndim == 3 else x.numpy() for x in plain))
    check("JAX's tree agrees", torch.tensor(y.tolist()).movedim(0, 2), selective_scan(*plain))

# %% [markdown]
# ## What the compiler made of it
#
# Compiling needs only the shapes, so we can afford our full-sized layer. We compile it for a CPU,
# and the result is text. In its last function, `ENTRY`, each line marked `fusion` is one kernel,
# and starts with the shape of what that kernel writes to memory. Had everything fused, there would
# be one such line, and no shape with an $N$ in it. Let us list those that have one, by their length
# in time.

# %%
import re

if jax:
    batch, dim, L, N = LAYER.values()
    shapes = [(L, batch, dim), (L, batch, dim), (dim, N), (L, batch, N), (L, batch, N)]
    program = jax.jit(jax_tree).lower(*(jax.ShapeDtypeStruct(s, "float32") for s in shapes))
    entry = program.compile().as_text().split("ENTRY")[1]
    steps = [int(x) for x in re.findall(rf"= f32\[(\d+),{batch},{dim},{N}\]\S* fusion", entry)]
    for length in sorted(set(steps), reverse=True):
        print(f"{steps.count(length)} kernels write ({length:4}, {batch}, {dim}, {N})")
    print(f"in all, {sum(steps) * batch * dim * N * 4 / 1e9:.1f} GB are written, to be read again")
    holds("the tree's levels go to memory", len(set(steps)) >= 8 and sum(steps) > 2 * L)

# %% [markdown]
# There is the tree, level by level, in memory. XLA never saw a scan. `associative_scan` is ordinary
# Python, which slices, multiplies and pads, once for each level. XLA does fuse those, and gets a
# few kernels for a level where PyTorch had many.
#
# Why stop there? A fused kernel of this kind works out each element of its result by itself, and
# whatever two elements share is computed twice. That is cheap for an exponential. But a state
# depends on every step before it, so fusing the whole tree would repeat $O(L)$ work for each of $L$
# results. So XLA shares that work by ending the kernel, and storing it. Our kernel shares it
# through a carry in a register. That is another algorithm, and XLA does not look for one.
#
# What of `lax.scan`, the loop? Its body does fuse, and going forward it holds one state at a time,
# though backward keeps them all. But the loop stays outside the kernel, so each turn is at least
# one launch. It helps to **unroll** it, which puts several steps in a turn.

# %% tags=["hide-input"]
holds("the loop wins forward", in_jax.ms("sequential") < in_jax.ms("associative"))
holds("the tree wins backward", in_jax.ms("associative", BOTH) < in_jax.ms("sequential", BOTH))
lag = {x: in_jax.ms("triton", x) / in_jax.ms("triton, from PyTorch", x) for x in (FORWARD, BOTH)}
holds("with backward, the kernel is about as fast from JAX", 0.9 < lag[BOTH] < 1.2)
show_table(
    in_jax.table(),
    f"Our layer in bf16, on one {results.hardware('jax_scan')}, by the wall clock. Each of JAX's "
    "scans has the best of several unrollings or layouts. Fwd: forward. Both: with backward. "
    "Chunks are the package's fallback, a loop that recomputes in backward to save memory.",
)

# %% [markdown]
# The listing gave the total written, on a CPU. The table gives the peak on a GPU, which is lower,
# but still gigabytes. The tree loses to the loop going forward, and wins with backward. Our kernel
# is {{ in_jax.speedup(FORWARD):.0f }} and {{ in_jax.speedup(BOTH):.0f }} times as fast as the
# winner of each. From JAX it takes {{ lag[FORWARD]:.2f }} times as long as from PyTorch, and
# {{ lag[BOTH]:.2f }} times with backward.
#
# ## The same kernel
#
# So JAX needs a kernel too, and we have one. Triton compiles it to PTX, the GPU's assembly
# language, which does not care who launches it. The package puts that in XLA's program as one
# opaque step, and tells JAX that the backward kernel is its derivative. Without a GPU, the same
# call runs a loop over chunks, which recomputes in backward.

# %%
if jax:
    from mamba_kernels.jax import selective_scan as jax_scan

    arrays = {name: x.numpy() for name, x in sample.items()}

    def loss_of(u):
        return (jax_scan(**arrays | {"u": u}, delta_softplus=True) * dout.numpy()).sum()

    du = jax.jit(jax.grad(loss_of))(arrays["u"])
    check("JAX gets the same gradient", torch.tensor(du.tolist()), true_gradients["u"])

# %% [markdown] tags=["remember"]
# A compiler fuses the algorithm that you wrote, and will not invent a carry. But a kernel, once
# written, belongs to no framework. ([Code](kernels/mamba_kernels/jax/api.py#selective_scan),
# [test](tests/for_jax/test_jax_scan.py#test_matches_the_loop), [manual](site/pages/jax.md).)

# %% [markdown] page="beyond"
# # Where this leads
#
# *What should you keep from all this?*
#
# We have computed the same eight readings by a loop, a tree, logarithms, chunks and a matrix. None
# of them is the fast one. The tree lost to the loop on a full card, and the matrix, which does the
# most arithmetic of all, won as soon as there was hardware to do it.

# %% [markdown] tags=["remember"]
# One line, $h_t = a_t h_{t-1} + b_t$, is a thermometer, a tree, a matrix and its own backward pass.
# Which form is fastest depends on what the hardware finds dear, and you can work that out by
# counting.

# %% [markdown]
# ## Where to go next
#
# To use these kernels, see [coming from mamba-ssm](site/pages/migrating.md), [the
# model](site/pages/model.md), [Mamba-2](site/pages/mamba2.md) and [the API](site/pages/api.md). To
# make them faster, start from [the kernel notes](site/pages/kernels.md).
#
# The [Mamba paper](https://arxiv.org/abs/2312.00752) should now be an easy read; its appendix on
# the hardware-aware algorithm is our middle chapters in a page. For Mamba-2, start with its
# authors' [four posts](https://tridao.me/blog/2024/mamba2-part1-model/). Sasha Rush's [Mamba: The
# Hard Way](https://srush.github.io/annotated-mamba/hard.html) taught the scan by a ladder of Triton
# kernels first, and we owe that idea to it.
