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
import math
import os
import sys
from functools import partial
from pathlib import Path

import pandas as pd
import torch
import torch.nn.functional as F

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is first imported.
    print("No GPU here: Triton kernels will run in its interpreter, which is right but slow.")
else:
    print(f"Triton kernels will be compiled for your {torch.cuda.get_device_name()}.")
if "__file__" in globals():  # A plain script, in a checkout.
    sys.path.insert(0, str(Path(__file__).parent / "kernels"))

from figures import charts, results, style
from figures.diagrams import (
    backward,
    block,
    hardware,
    influence,
    memory,
    rounding,
    scans,
    tally,
    thermometer,
)
from figures.notebook import NO_TRITON, check, figure, have_triton, relative_error, source
from figures.results import BOTH, FORWARD

style.use()

# %% tags=["hide-input"]
figure(
    charts.headline(),
    caption=f"Where we end up, on one {results.hardware()}. Over six model-sized shapes, a call "
    f"of the kernel that you are about to read is {results.speedup(FORWARD):.1f} times as fast "
    f"as the official one, mamba-ssm's, and {results.speedup(BOTH):.1f} times with the backward "
    "pass. The chart shows the kernels alone. Switch to the whole call to see where we lose: "
    "on short sequences, our time in Python makes us slower than mamba-ssm.",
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
# costs](#where-the-time-goes), [learn Triton](#triton-from-nothing), and read the kernel. Last we
# [train a model](#the-mamba-block-trained) on it, and watch it learn what to ignore. By the end you
# should be able to derive the kernel yourself, and to predict its speed on the back of an envelope.
#
# Listings that name a file are read from the package `mamba_kernels`, so the kernel that we teach
# is the one that you would [import](site/pages/migrating.md). Each line that starts with ✓ was
# printed by `check(claim, got, want)`, which stops the build if the two differ by more than one
# part in 100,000.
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
# Run these ten lines. They compute Mamba's scan by a loop and by a tree. Will the two agree to the
# last bit?

# %%
from mamba_kernels import discretize, scan, selective_scan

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
figure(
    thermometer.rules(),
    caption="One long dip in a 40 °C cup; the broad grey band is the exact curve. Drag Δ down "
    "and the rules agree. Drag it past 2 and Euler's swings grow. The dots of "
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
# ([Module](kernels/mamba_kernels/discretization.py), [tests](tests/test_discretization.py).)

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
figure(
    influence.fixed_and_selective(dips, cup=3),
    caption="The percentage of each cup (column) in each reading (row). On the left every "
    "column is the same column, shifted. On the right, the tea's columns are empty. "
    "Raise cup 3's Δ and it blots out everything before it; lower it to 0 and cup 3 "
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
# ([Module](kernels/mamba_kernels/selective/definition.py),
# [tests](tests/selective/test_selective.py).)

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
exact = {name: x.double().requires_grad_() for name, x in sample.items()}
truth = selective_loop(**exact)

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
# algorithm, and [`selective_state_update`](kernels/mamba_kernels/step/api.py) is one turn of
# it. Our troubles come when the whole sequence is there at once.

# %% [markdown] tags=["remember"]
# The selective scan is discretize, scan, read out. Written plainly it takes $L$ steps in a row, and
# makes tensors with $N$ times as many numbers as its input.
# ([Module](kernels/mamba_kernels/scans/sequential.py), [tests](tests/scans/test_scan.py).)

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
# near $L \log_2 L$. Step through them, and through a third that gets most of the good of both.

# %% tags=["hide-input"]
algorithms = {
    "loop": partial(sequential_scan, h0=zero),
    "Hillis-Steele": hillis_steele,
    "Blelloch": partial(blelloch_scan, h0=zero),
}
figure(
    scans.rounds(algorithms),
    caption="Sixteen steps, traced from the three functions on these pages. Each mark below the "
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

# %% [markdown] tags=["aside"]
# **Why is a tree scan in plain PyTorch or JAX often slower than a loop?**
#
# Depth matters only if processors are idle. Our layer has $8 \times 1536 \times 16$, nearly
# 200,000, independent recurrences, so each turn of the loop already gives the whole GPU something
# to do. The tree then brings up to three times the work. Worse, every level is a new tensor,
# written out to memory and read back at every other element. So the tree loses wherever a turn of
# the loop is cheap to start, as it is on a CPU or in compiled code. A Python loop that drives a GPU
# has a cost of its own, and we will [weigh the two](#testing-the-model) soon.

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
# ([Module](kernels/mamba_kernels/scans/blelloch.py), [tests](tests/scans/test_scan.py).)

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
steps = 0.1 * torch.rand(16_384)
long_a = torch.exp(-torch.arange(1.0, 17)[:, None] * steps)  # (16 states, 16,384 steps)
long_b = steps * torch.randn(16, 16_384)
long_h = scan(long_a.double(), long_b.double(), method="sequential")
print(f"finite on the long sequence: {by_ratio(long_a, long_b).isfinite().float().mean():.0%}")

# %% [markdown]
# ## First failure: the product vanishes
#
# Gates are below 1, so their product falls exponentially. The states are ordinary numbers, but we
# compute each as something tiny times something huge, and fp32 ends near $10^{38}$.

# %% tags=["hide-input"]
figure(
    rounding.underflow(long_a[-1, :256]),
    caption="The running product of the fastest state's gates. It takes little more than a "
    "hundred steps to leave fp32's range. From then on the formula gives infinity, and "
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
figure(
    charts.error_by_length(),
    caption="Error against a float64 scan, for every method in this tutorial. In fp32, "
    "Heinsen's line climbs while the others stay level. Switch to bf16: rounding the "
    "output to eight bits costs so much that it hides almost every difference.",
    alt="Relative error against sequence length for each scan method, with a control for "
    "the data type.",
)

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
# ([Module](kernels/mamba_kernels/scans/heinsen.py), [tests](tests/scans/test_scan.py).)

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
# the carry is always known in time. This is how our kernel will normally work.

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
# ([Module](kernels/mamba_kernels/scans/chunked.py), [tests](tests/scans/test_scan.py).)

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
# We can watch this happen. [`tally`](figures/diagrams/tally.py) counts the kernels that some code
# launches, and adds up what each reads and writes. One step of our recurrence has three tensors to
# read and one to write, but PyTorch moves six, because the product goes out to memory and comes
# back.

# %%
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
    alt="On the left, three kernels exchange thick arrows for gates, tokens and states with "
    "memory. On the right, one kernel has a thin arrow in and a thin arrow out.",
)

# %% [markdown]
# ## Two speed limits
#
# We measured two things about our {{ results.hardware() }}, with the simplest kernels that we could
# write. It moves **{{ results.copy_bandwidth() / 1e12:.1f }} trillion bytes a second** to or from
# memory. And it computes **{{ results.exp2_rate() / 1e12:.1f }} trillion exponentials a second**.
# Exponentials have their own units on the chip, which are far fewer than those that multiply and
# add, so they are the arithmetic to count.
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
def count(batch, dim, L, N):
    elements = batch * dim * L
    fused_bytes = 2 * (4 * elements + 2 * batch * N * L)  # u, delta, z and out; B and C
    unfused_bytes = fused_bytes + 6 * 4 * N * elements  # a, b and h, each written and read
    return unfused_bytes, fused_bytes, N * elements


unfused_bytes, fused_bytes, exponentials = count(**LAYER)
unfused_ms = 1000 * unfused_bytes / results.copy_bandwidth()
bytes_ms = 1000 * fused_bytes / results.copy_bandwidth()
exponentials_ms = 1000 * exponentials / results.exp2_rate()
floor_ms = max(bytes_ms, exponentials_ms)

# %% [markdown] tags=["exercise"]
# Before you look below: at $N = 16$, by what factor does fusion cut the bytes? Will it cut the time
# by the same factor?

# %% [markdown] tags=["answer"]
# From $8 + 24 \times 16 = 392$ bytes an element to 8, a factor of 49. But the time falls only until
# it meets the other limit. For our layer the fused bytes take {{ bytes_ms:.3f }} ms and the
# exponentials {{ exponentials_ms:.3f }} ms, so the most that fusion can gain over a perfect unfused
# scan is a factor of {{ unfused_ms / floor_ms:.0f }}.

# %% tags=["hide-input"]
figure(
    memory.calculator(count, results.copy_bandwidth(), results.exp2_rate()),
    caption="The function above, with sliders. Batch, dim and L stretch all three bars alike. "
    "Only N changes the story: with few states the fused kernel waits for memory, and "
    "with many it waits for exponentials.",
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
def predict(method):
    kernels, moved = tally.tally_method(method, **LAYER)
    return {
        "kernels": kernels,
        "GB moved": moved / 1e9,
        "predicted ms": 1000 * moved / results.copy_bandwidth(),
        "measured ms": results.ms(method),
    }


costs = pd.DataFrame.from_dict({m: predict(m) for m in ("sequential", "blelloch")}, orient="index")
costs.round(1)

# %% tags=["hide"]
loop_cost, tree_cost = costs.loc["sequential"], costs.loc["blelloch"]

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
# Even the faster of the two takes {{ costs["measured ms"].min() / floor_ms:.0f }} times as long as
# the floor. No choice of scan algorithm will close that gap, because the time is not going on the
# scan. It is going on trips and launches.

# %% [markdown] tags=["exercise"]
# At what $N$ do the two limits of the fused kernel meet? What does that say about a model with
# fewer states than that?

# %% [markdown] tags=["answer"]
# When $N$ exponentials take as long as 8 bytes: on our card, at $N \approx$
# {{ 8 * results.exp2_rate() / results.copy_bandwidth():.0f }}. Below that, an ideal kernel is
# waiting for memory anyway, and more states would cost it nothing.

# %% [markdown] tags=["remember"]
# Count bytes, exponentials and launches before you time anything. Unfused, the scan is bound by
# bytes. Fused, at $N = 16$, it is bound by exponentials. ([How the two limits are
# measured](figures/measure/floors.py), [all the benchmarks](site/pages/benchmarks.md).)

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
# We will climb to Mamba by a ladder of four small kernels. Edit them and break them. `DEVICE` is
# your GPU if you have one. If not, they run on the CPU in Triton's interpreter
# (`TRITON_INTERPRET=1`), where even `print` works as usual.

# %%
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
    running_sum[(3,)](b, h, L=20, STEPS=32)  # three programs
    check("rung 1 is cumsum", h, b.cumsum(-1))

# %% [markdown]
# Adding a tile to a pointer gives a tile of addresses, which one `tl.load` fetches. Masked
# positions get the value `other`. Without the masks, the last twelve positions of one program's
# tile would trample on the next row.
#
# The square brackets hold the grid: how many programs to start. A kernel returns nothing, so we
# hand it a tensor to fill. `tl.constexpr` marks a value that is baked in at compile time, and each
# new value compiles a new kernel.
#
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
    gated_scan[(1,)](gates.to(DEVICE), tokens.to(DEVICE), h, L=8, STEPS=32)
    check("rung 2 gives the eight readings", h, readings)

# %% [markdown] tags=["aside"]
# **Why did early Triton scans pack two floats into one 64-bit integer?**
#
# Before Triton 3.0, `associative_scan` took a single tensor, and our step is a pair. So people
# [glued the bits of $a$ and $b$ together](https://github.com/triton-lang/triton/issues/2359), and
# prised them apart inside the combine. [Scans over
# tuples](https://github.com/triton-lang/triton/pull/2947) made that unnecessary.

# %% [markdown]
# ## Rung 3: a carry
#
# A tile lives in registers, so it cannot grow with the sequence. We walk along the row a tile at a
# time, and keep the carry in a variable. The scan returns both halves of each combined step, which
# are just the "kept" and "from zero" that we need.
#
# A tile cannot be indexed, because its elements are scattered over threads. To get the last one, we
# zero the others and sum.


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
    carried_scan[(2,)](a, b, h, L=100, STEPS=32)
    check("rung 3 scans 100 steps, 32 at a time", h, long_h[:2, :100])

# %% [markdown]
# This is already a useful kernel, and `scan(..., method="triton")` is [its grown-up
# form](kernels/mamba_kernels/scans/fused/kernels.py), which does not bake in `L`. Predict its
# speed: it reads two tensors and writes one, exactly as `a * b` does, so at best it should take as
# long as one multiplication. On {{ 8 * 1536:,d }} rows of 4,096 steps, the kernel reaches
# {{ results.first_order_share():.0% }} of that speed. The tree that seemed so costly in PyTorch
# hides behind the wait for memory.

# %% tags=["hide-input"]
figure(
    charts.first_order_benchmark(),
    caption="The plain scan beside the accelerated-scan library's three and a bare "
    "multiplication. Higher is faster. Going forward, ours follows the multiplication "
    "up to the ceiling, the speed of memory. These are the kernels alone: with Python's "
    "time added, our shortest calls with backward are slower than its CUDA scan.",
    alt="Bandwidth against sequence length for our Triton scan, three other scans and an "
    "elementwise product.",
)

# %% [markdown]
# ## Rung 4: many states
#
# But a kernel that is *given* $a$ and $b$ still has to read those enormous tensors. The last rung
# makes them on the chip. Each program takes one channel of one sequence, and its tile gains an axis
# for the $N$ states. It loads the small things, broadcasts them into gates and tokens, scans, and
# sums the states away again before it stores anything.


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


if have_triton():  # the inputs of the very first exercise
    y = torch.empty_like(u, device=DEVICE)
    tiny_mamba[(dim, batch)](*(x.to(DEVICE) for x in (u, delta, A, B, C)), y, L, N, STEPS=32)
    check("rung 4 is a fused selective scan", y, by_loop)

# %% [markdown]
# That is Mamba's hardware-aware scan, in twenty lines. No tensor of shape (batch, dim, N, L) ever
# exists.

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
    gated_scan[(1,)](cut.to(DEVICE), tokens.to(DEVICE), h, L=8, STEPS=32)
    check("the last four cups start from zero", h[4:], scan(gates[4:], tokens[4:]))

# %% [markdown] tags=["remember"]
# A Triton program loads tiles, computes and stores. Whatever it does not store costs no bytes. A
# loop over tiles, with a carry, handles any length.
# ([Module](kernels/mamba_kernels/scans/fused/kernels.py), [tests](tests/scans/test_scan.py).)

# %% [markdown] page="forward" nav="The fused forward"
# # The fused forward
#
# *Rung 4 is correct, and moves few bytes. What stands between it and the floor?*
#
# Mostly, the talk between threads. Rung 4 lays time across the threads of a warp, so every state
# goes through five rounds of shuffles, each with a combine, where a loop would do one multiply-add.
# And with one channel to a program, each of 1,536 channels fetches the same $B$ and $C$ again.
#
# The kernel that we ship makes two changes. A program takes several channels, which share what it
# loads of $B$ and $C$. And it turns the tile round, so that **a thread owns a few states, and does
# all their steps itself**. Our layer has nearly 200,000 independent recurrences, enough to keep
# every thread busy without ever cutting one up. After all those trees, the fastest scan is the loop
# that we began with, run in registers.

# %% tags=["hide-input"]
figure(
    hardware.program_tile(),
    caption="A program owns a band of channels and walks along it. For each tile it loads the "
    "thin tensors, makes the thick ones on the chip, and sums them away. Only the carry "
    "survives to the next tile.",
    alt="A grid of channels by time with one tile enlarged. Inside it, loaded inputs become "
    "gates and tokens, then states, then the output, with a carry looping back.",
)

# %% [markdown]
# A tile now has axes for steps, states and channels. You cannot tell Triton which thread should
# hold what, but you can know its habits. It deals out the last axis to threads first, then the one
# before, and whatever is left over stays within each thread. So putting time *first* is what keeps
# it there. (The [real shape](kernels/mamba_kernels/selective/fused/layout.py) has two more axes.
# One lets a thread hold two channels, and the other seats threads beside those that read the same
# shared memory.)

# %% tags=["hide-input"]
from mamba_kernels.selective.fused.plan import plan_forward

plan = plan_forward(8 * 1536, 1536, 16, 2048, 132)  # our layer, on an H100's 132 processors
figure(
    hardware.owners(plan.tile),
    caption="Our layer's tile, seen end on, with time going into the page. Each square is one "
    "recurrence, and bears the number of the thread that runs it. No thread needs "
    "another's help to scan.",
    alt="A grid of states by channels, numbered by thread. Thread 0's squares are "
    "highlighted, and drawn again as rows of steps.",
)

# %% [markdown]
# Now we can read the kernel, from the inside out.
#
# ## Discretize
#
# $$
# {\color{#d98e00} a} = e^{\Delta A} = 2^{\Delta \cdot A \log_2 e},
# \qquad {\color{#009e73} b} = (\Delta u) \, B
# $$
#
# The hardware's exponential is base 2. So we multiply $A$ by $\log_2 e$ once, before the loop, and
# call that the `rate`. We also form $\Delta u$, the `drive`, once for all $N$ states. The principle
# is the same in both: whatever happens for every state is paid for sixteen times, so move all that
# you can outside.

# %% tags=["hide-input"]
source("selective/fused/equations.py", "discretize")

# %% [markdown]
# `ZOH` is a compile-time constant, so that `if` costs nothing. The branch that is not taken is
# never compiled.
#
# ## Scan
#
# $$
# {\color{#2589cc} h_t} = {\color{#d98e00} a_t} \, {\color{#2589cc} h_{t-1}} + {\color{#009e73} b_t}
# $$

# %% tags=["hide-input"]
source("selective/fused/equations.py", "scan_tile")

# %% [markdown]
# Here is our line at last, as it runs. `tl.static_range` unrolls the loop, so `t` is a constant in
# each copy. [`pick`](kernels/mamba_kernels/selective/fused/layout.py#pick) is rung 3's trick for
# reading one step of a tile, and `tl.where` writes one. They look costly, but when one thread holds
# every step, the compiler sees that they only name a register. What remains is one multiply-add for
# each step of each state. The forward pass ignores `before`, which is there for the backward.
#
# ## Load, and mind the edges
#
# Lengths are rarely a multiple of the tile. The steps that hang over the end are computed like any
# others, and they must leave the state alone, since a caller may ask for it.

# %% [markdown] tags=["exercise"]
# The kernel loads `u`, `delta` and `B`, and not $a$ and $b$. Which fill values turn an overhanging
# step into the identity, $(1, 0)$? Is `other=0.0` on every load enough?

# %% [markdown] tags=["answer"]
# We need $\Delta = 0$: a skipped cup. But a loaded 0 becomes
# $\operatorname{softplus}(0 + \text{bias})$, which is positive, and the state would go on leaking.
# So $\Delta$ must be zeroed *after* the softplus. The outputs do not show this bug; only the last
# state does.

# %% tags=["answer"]
padded = {name: F.pad(x, (0, 11)) if x.ndim == 3 else x for name, x in sample.items()}
_, right = selective_scan(**sample, delta_softplus=True, return_last_state=True)
_, leaked = selective_scan(**padded, delta_softplus=True, return_last_state=True)
print(f"zeros before the softplus put the last state {relative_error(leaked, right):.0%} off")

padded["delta"][..., 37:] = -torch.inf  # softplus gives 0
_, kept = selective_scan(**padded, delta_softplus=True, return_last_state=True)
check("zeros after it leave the state alone", kept, right)

# %% tags=["hide-input"]
source("selective/fused/memory.py", "load", "load_delta")

# %% [markdown]
# `piece` says which sequence, channels and steps this program has been given, and `inside` is false
# where the tile overhangs them. Every load widens to fp32. Half precision is for storage only: a
# bf16 state of 256 could not even count up to 257.
#
# ## One tile
#
# $$
# \text{out}_t = \Bigl( \sum_n C_{t,n} \, {\color{#2589cc} h_{t,n}} +
# D \, {\color{#009e73} u_t} \Bigr) \, z_t \, \sigma(z_t)
# $$
#
# Now we can put the five equations together. `x` holds the pointers to the inputs, `skip` is $D$,
# and `K` holds the compile-time constants. These small functions are all inlined, so they cost
# nothing to call.

# %% tags=["hide-input"]
source("selective/fused/forward_kernels.py", "load_and_discretize", "forward_tile")

# %% [markdown]
# Threads still talk in two places. $\Delta$ and the drive are computed once, and handed through
# shared memory to the threads that need them (`for_each_state`). And the threads that share a
# channel add up their parts of $y$ (`sum_over_states`). As for $B$ and $C$, every program reads
# them, so [a tiny kernel](kernels/mamba_kernels/selective/fused/preparation.py#time_major_kernel)
# first copies them into the order and the precision in which they will be wanted.
#
# ## The walk
#
# The kernel itself is rung 3: a loop over tiles, with a carry. `num_stages` asks Triton to start
# fetching the next tiles while this one is computed, so that the wait for memory hides behind the
# exponentials. Two things here are for later. `saved` is for [the backward
# pass](#recomputation-and-the-fused-backward), and `cross_pieces` does nothing unless [a sequence
# is split](#when-there-are-too-few-rows) between programs.

# %% tags=["hide-input"]
source("selective/fused/forward_kernels.py", "forward_kernel")

# %% [markdown]
# Here it runs on our awkward little sample, in which neither the 3 channels nor the 37 steps fill a
# tile.

# %% tags=["needs-triton"]
if have_triton():
    leaves = {name: x.detach().to(DEVICE).requires_grad_() for name, x in sample.items()}
    fused_out = selective_scan(**leaves, delta_softplus=True, method="triton")
    check("the fused kernel gives the five equations", fused_out, truth)

# %% tags=["hide"]
kernel_ms = partial(results.ms, kernels_alone=True)

# %% [markdown]
# ## Against the floor
#
# We predicted that our layer could not take less than {{ floor_ms:.2f }} ms, and that a perfect
# unfused scan would take {{ unfused_ms:.1f }} ms. Leaving out Python's time, our kernels take
# **{{ kernel_ms("ours"):.2f }} ms**, and mamba-ssm's {{ kernel_ms("mamba-ssm"):.2f }} ms.
#
# So we are at {{ kernel_ms("ours") / floor_ms:.1f }} times the floor. What did the count leave
# out? The softplus and the sigmoid use the exponential units three more times for each element,
# which makes 19 operations and not 16. And those units are busy only if they are fed. Each
# exponential comes with four other instructions (two multiplications to discretize, a multiply-add
# to scan, another to read out), and with its share of loading, converting and talking. A processor
# can start only about eight instructions in the time of one exponential, so there is little slack.
#
# The rest we learned from a profiler. The talk that remains, and the loads of $B$ and $C$, all go
# through one pipe in each processor, and it is a bottleneck too. A GPU hides such waits by turning
# to another warp. But our warps hold so many registers that only a few fit at once, and sometimes
# all of them are waiting. A floor assumes that everything overlaps perfectly. It tells you when to
# stop trying, not what you will get.

# %% [markdown] tags=["remember"]
# Give each thread whole recurrences, keep $a$, $b$ and $h$ in registers, and do as little as
# possible for each state. Pad with $\Delta = 0$.
# ([Module](kernels/mamba_kernels/selective/fused/forward_kernels.py),
# [tests](tests/selective/test_fused.py).)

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
sequential_scan(a, b, zero)[-1].backward()  # autograd, through the plain loop
check("the gates' gradient", da, a.grad)
check("the tokens' gradient", db, b.grad)

# %% [markdown]
# The package's [general form](kernels/mamba_kernels/scans/derivatives.py#gradients) is the same few
# lines, for any axis and direction.
#
# ## Rung 5: a kernel that PyTorch can differentiate
#
# In a kernel, reversing and shifting copy nothing. They are just different addresses: count `t`
# downwards, and load the gate from one place further on. The combine is rung 2's, unchanged. A
# `torch.autograd.Function` then tells PyTorch which kernel is the other's backward, and what to
# keep between them.


# %% tags=["needs-triton"]
@triton.jit
def gated_scan_backward(a_ptr, h_ptr, dh_ptr, da_ptr, db_ptr, L, STEPS: tl.constexpr):
    t = L - 1 - tl.arange(0, STEPS)  # the last step first
    at = tl.program_id(0) * L + t
    next_a = tl.load(a_ptr + at + 1, mask=(t >= 0) & (t + 1 < L), other=1.0)
    previous_h = tl.load(h_ptr + at - 1, mask=t >= 1, other=0.0)
    dh = tl.load(dh_ptr + at, mask=t >= 0, other=0.0)
    _, g = tl.associative_scan((next_a, dh), axis=0, combine_fn=then)
    tl.store(da_ptr + at, g * previous_h, mask=t >= 0)
    tl.store(db_ptr + at, g, mask=t >= 0)


class GatedScan(torch.autograd.Function):  # for one row of up to 32 steps
    @staticmethod
    def forward(ctx, a, b):
        h = torch.empty_like(b)
        gated_scan[(1,)](a, b, h, len(a), STEPS=32)
        ctx.save_for_backward(a, h)
        return h

    @staticmethod
    def backward(ctx, dh):
        a, h = ctx.saved_tensors
        da, db = torch.empty_like(a), torch.empty_like(h)
        gated_scan_backward[(1,)](a, h, dh.contiguous(), da, db, len(a), STEPS=32)
        return da, db


if have_triton():
    a, b = (x.to(DEVICE).clone().requires_grad_() for x in (gates, tokens))
    GatedScan.apply(a, b)[-1].backward()
    check("rung 5 gives both gradients", torch.cat([a.grad, b.grad]), torch.cat([da, db]))

# %% [markdown] tags=["exercise"]
# This backward pass has a bug, and yet it passed its author's test. Find the bug, and guess the
# test.
#
# ```python
# g = scan(a, dh, reverse=True)
# da, db = g * previous_h, g
# ```

# %% [markdown] tags=["answer"]
# It uses $a_t$ where it needs $a_{t+1}$. If every gate is the same, that makes no difference, so a
# test on a moving average passes. Test with gates that vary.

# %% tags=["answer"]
for name, a in {"equal gates": torch.full((8,), 0.5), "our gates": gates}.items():
    _, right = scan_backward(a, readings, only_the_last)
    wrong = scan(a, only_the_last, reverse=True)
    print(f"{name}: error {relative_error(wrong, right):.2f}")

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


dout = torch.randn(truth.shape)
true_gradients = dict(zip(exact, torch.autograd.grad(truth, [*exact.values()], dout), strict=True))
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
# ([Module](kernels/mamba_kernels/scans/derivatives.py), [tests](tests/scans/test_scan.py).)

# %% [markdown] page="recomputation" nav="Recomputation"
# # Recomputation and the fused backward
#
# *The gradients need $h$, and the forward kernel threw it away. Now what?*
#
# Storing the states would undo all our work. For our layer, writing them and reading them back
# would take {{ 8000 * math.prod(LAYER.values()) / results.copy_bandwidth():.1f }} ms. Computing
# them all again takes one more round of exponentials, {{ exponentials_ms:.2f }} ms at best. Here
# **recomputation** is not the usual trade of time for memory. It saves both.
#
# There is a snag. The gradient travels from the last step to the first, and states can be made only
# from first to last. It is tempting to run the recurrence in reverse, as
# $h_{t-1} = (h_t - b_t)/a_t$. But that divides by gates, and we saw in [log space](#log-space) how
# that ends: what the thermometer has forgotten is gone.
#
# So the forward pass leaves a trail. It saves the carry at regular intervals. The backward pass
# takes the intervals from last to first, rebuilds the states of each from its saved carry, uses
# them, and lets them go.

# %% tags=["hide-input"]
figure(
    backward.checkpoints(),
    caption="Dark states are stored, and pale ones exist only for a moment. The backward pass "
    "goes forward through one interval to rebuild it, and then back through it with the "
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

# %% tags=["hide"]
from mamba_kernels.selective.fused import arguments

interval = arguments.CHUNK

# %% [markdown]
# Our kernel saves a state every {{ interval }} steps, and calls that interval a chunk. At $N = 16$
# that costs {{ 4 * 16 / interval:g }} bytes for each element of `u`, in place of 64.
#
# ## The reversed scan, on a tile
#
# $$
# {\color{#cc6699} g_t} = {\color{#cc6699} dh_t} +
# \underbrace{{\color{#d98e00} a_{t+1}} \, {\color{#cc6699} g_{t+1}}}_{\text{carry}}
# $$
#
# The shift by one is a nuisance at a tile's edge, where $a_{t+1}$ belongs to the neighbour. The way
# out is to let each step multiply by its own gate *before* it passes the gradient on. The carry is
# then the whole product, and the last one, $a_0 g_0$, is the gradient of the initial state.

# %% tags=["hide-input"]
source("selective/fused/equations.py", "scan_tile_backward")

# %% [markdown]
# `direct` is our $dh$. What each step has `passed` is useful twice. The exponent's gradient was
# $r = g_t a_t h_{t-1}$, which is `passed * before`. The code calls it `dlog_a`.
#
# ## One tile's gradients
#
# A tile begins by running forward again, from the state `h` that enters it. With the states at
# hand, it can take the first gradients:
#
# $$
# dy = d\text{out} \cdot z \, \sigma(z),
# \quad dC_n = \sum_{\text{channels}} {\color{#2589cc} h_n} \, dy
# $$

# %% tags=["hide-input"]
source("selective/fused/backward_kernels.py", "backward_tile", stop="# The reversed scan")

# %% [markdown]
# Then comes the reversed scan, with $dh = C \, dy$, and the rest of the last chapter's list. The
# sum $\sum_n g_n B_n$ is the gradient of the drive, and serves both $du$ and $d\Delta$. The factor
# `LN2` turns the rate back into $A$. `discretize_backward` only adds the terms for zero-order hold.
# And $dz$ is $y$ times a factor that `gate_backward` worked out beside $dy$.
#
# $$
# \begin{aligned}
# dA_n &= \textstyle\sum_{\text{batch},\, t} r_n \Delta \\
# dB_n &= \textstyle\sum_{\text{channels}} {\color{#cc6699} g_n} \cdot \text{drive} \\
# d\Delta &= \textstyle\sum_n r_n A_n + u \cdot d\text{drive} \\
# du &= \Delta \cdot d\text{drive} + D \, dy
# \end{aligned}
# $$

# %% tags=["hide-input"]
source("selective/fused/backward_kernels.py", "backward_tile", start="# The reversed scan")

# %% [markdown]
# ## The sums are the hard part
#
# The three kinds of sum have very different prices. A sum over *states* stays within a program. A
# sum over *time*, for $dA$, $dD$ and the bias, is a running total in registers. But $dB$ and $dC$
# are sums over *channels*, and the channels are spread over hundreds of programs. The sharing that
# made $B$ and $C$ cheap to read makes their gradients dear to write.
#
# Each program sums its own channels, and adds the result into memory with an **atomic** addition,
# which is safe when others are adding at the same address.

# %% tags=["hide-input"]
source("selective/fused/backward_kernels.py", "add_projection_gradient")
source("selective/fused/memory.py", "store_projection")

# %% [markdown]
# Atomic additions arrive in any order, and rounding depends on order, so the last bits of $dB$ and
# $dC$ differ from run to run. Under `torch.use_deterministic_algorithms(True)` each block of
# channels has a sum of its own, and they do not. Either way, [one last small
# kernel](kernels/mamba_kernels/selective/fused/totals.py) adds up what was left in parts.
#
# ## The walk back
#
# The backward pass keeps so much in registers that even a chunk is too long for it. Its tiles have
# 8 steps, and so it plays the same trick twice. From a chunk's saved state,
# [`rebuild`](kernels/mamba_kernels/selective/fused/backward_kernels.py#rebuild) finds the state at
# the start of each of its tiles. Then the tiles go last to first.

# %% tags=["hide-input"]
source(
    "selective/fused/backward_kernels.py", "backward_kernel", start="carry = memory.load_boundary"
)

# %% tags=["needs-triton"]
if have_triton():
    fused_out.backward(dout.to(DEVICE))
    for name, leaf in leaves.items():
        check(f"the fused d{name}", leaf.grad, true_gradients[name])

# %% [markdown] tags=["exercise"]
# Predict the floor for forward plus backward on our layer. Count the bytes for each element of `u`,
# and the fewest exponentials that any recomputing kernel needs.

# %% [markdown] tags=["answer"]
# The backward reads `u`, `delta`, `z` and `dout`, and writes three gradients: 14 bytes, on top of
# the forward's 8, or {{ results.floors_ms(8, 1536, 2048, which=BOTH)[0]:.2f }} ms in all. Every
# gate is computed at least twice, which takes
# {{ results.floors_ms(8, 1536, 2048, which=BOTH)[1]:.2f }} ms.

# %% [markdown]
# Forward plus backward, the kernels alone take **{{ kernel_ms("ours", BOTH):.2f }} ms**, against
# mamba-ssm's {{ kernel_ms("mamba-ssm", BOTH):.2f }} ms. That is
# {{ kernel_ms("ours", BOTH) / max(results.floors_ms(8, 1536, 2048, which=BOTH)):.1f }} times the
# floor, a wider gap than the forward's. Rebuilding computes three quarters of the gates a third
# time. Each state now needs about a dozen multiplications, where the forward needed four. And there
# are five sums between threads, where the forward had one. Exponentials are no longer the main
# thing to count.
#
# The memory is as we planned it. Training our layer needs
# {{ results.peak_bytes("ours", BOTH) / 1e6:,.0f }} MB beyond its inputs, most of that for the
# output and the gradients themselves. mamba-ssm, which also recomputes, needs
# {{ results.peak_bytes("mamba-ssm", BOTH) / 1e6:,.0f }} MB, and the unfused tree
# {{ results.peak_bytes("blelloch", BOTH) / 1e6:,.0f }} MB.
#
# None of this plan needs a GPU. `selective_scan(..., method="chunked")` follows it [in plain
# PyTorch](kernels/mamba_kernels/selective/chunked/passes.py), with a CPU's cache in the place of
# the chip, and is what you get when there is no Triton.

# %% tags=["hide-input"]
figure(
    charts.memory_by_length(),
    caption="Measured peak memory. The methods that make (batch, dim, N, L) tensors climb far "
    "above those that recompute. Our kernel's line and mamba-ssm's lie on top of each "
    "other. A line ends where its method ran out of memory or time.",
    alt="Peak memory against sequence length for each method, on logarithmic axes.",
)

# %% [markdown] tags=["remember"]
# Save a carry now and then, and rebuild the rest on the chip: that is faster than reading it. What
# is shared going forward must be summed going back.
# ([Module](kernels/mamba_kernels/selective/fused/backward_kernels.py),
# [tests](tests/selective/test_fused.py).)

# %% [markdown] page="measurements" nav="Loop or tree?"
# # Loop or tree?
#
# *We built a tree, and then shipped a loop. When is that the wrong choice?*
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
# that had nothing else to do.

# %% [markdown] tags=["exercise"]
# An H100 or H200 has 132 processors. Each runs four warps at a time, and wants at least one spare
# for each, to turn to while another waits. Suppose that a warp takes 8 channels. About how many
# rows fill the card? Does the length matter?

# %% [markdown] tags=["answer"]
# $132 \times 4 \times 2 \times 8$, or about 8,000 rows. Our layer has 12,288. Length should hardly
# matter: doubling it doubles the time of either kernel. So on the map below, expect the border to
# be level, at some thousands of rows.

# %% tags=["hide-input"]
figure(
    charts.loop_or_tree(),
    caption="Which kind of tile is fastest, and by how much. Read up a column to see the tree "
    "lose its lead as rows are added. Then allow the sequence to be split between "
    "programs, and watch what happens at the bottom.",
    alt="A map over rows and length, with each cell coloured by whether a loop or a tree is "
    "faster.",
)

# %% tags=["hide"]
whole = results.best_tiles(split=False).dropna()
lean = whole.groupby("rows")["loop_over_tree"].median()  # above 1 where a tree is faster

# %% [markdown]
# With few rows a tree wins, by up to {{ whole["loop_over_tree"].max():.1f }} times. Near a thousand
# rows it is close, and at {{ lean[lean < 1].index.min():,d }} the loop wins at every length. That
# is sooner than we guessed: doing less work, it can win before the card is full.
#
# Three things we did not predict. Length does matter a little: the tree's lead is smaller on short
# sequences. Once the card is full, the margins are small, since loop and tree compute the same
# exponentials. And in the top row, a very shallow tree is ahead again. The trees come from [a bare
# measuring kernel](figures/measure/tile_kernel.py) whose threads hold *all* the states of a
# channel, and so never have to talk to sum them. With that many rows, that seems to be worth a
# round of shuffles.
#
# ## When there are too few rows
#
# There is another way to find work for idle processors, and we know it already: summarise, scan the
# summaries, finish, with whole programs as the workers. A first kernel runs each piece of the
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

# %% [markdown]
# The main kernel then takes its carry through the pieces before its own, one step for each.

# %% tags=["hide-input"]
source("selective/fused/summaries.py", "cross_pieces")

# %% [markdown]
# Nearly every gate is now computed twice, so the floor doubles. That is a good price for filling a
# card that was mostly idle: in the map's second view, the split loop beats every tree in the bottom
# rows (we did not split the trees). It is a bad price otherwise. [A small
# rule](kernels/mamba_kernels/selective/fused/plan.py) decides from the shape and the size of the
# card, so nobody waits for autotuning. The backward pass splits more readily, because its summaries
# need no states and no sums, and are cheap beside the rest of its work. Packed documents are pieces
# too, with no carry between them, and only a long one is cut further.
#
# ## What each idea bought
#
# Here is the whole journey for our layer, one change at a time. Predict each before you look.
#
# - **Chunks in PyTorch** keep little, but every operation still makes its trip. Expect less memory,
#   the same bytes, and far more launches.
# - **A scan kernel alone**, rung 3, removes the tree's trips and leaves the six big ones. It cannot
#   beat {{ unfused_ms:.1f }} ms.
# - **Fusing** removes those. Its floor is {{ floor_ms:.2f }} ms, but with one recurrence, or
#   *cell*, to a thread, every state's part of $y$ must cross between threads.
# - **Four cells a thread** and **loading ahead** change neither the bytes nor the exponentials.
#   They can only close the gap to the floor, by cutting talk and hiding waits.

# %% tags=["hide-input"]
figure(
    charts.ladder(),
    caption="From plain PyTorch to the shipped kernel, with the two floors in grey, on a "
    "logarithmic axis. The fused steps are timed without Python. Not making the big "
    "tensors is the great leap; the rest is about how threads share the work.",
    alt="Horizontal bars of time for each step towards the fused kernel, beside the floors "
    "for bytes and exponentials.",
)

# %% tags=["hide"]
alone_ms = results.ladder_ms("a scan kernel, states in memory")
first_fused_ms = results.ladder_ms("fused and recomputed")

# %% [markdown]
# The chunks take {{ results.ladder_ms(1):.0f }} ms, and the unfused scan
# {{ results.ladder_ms(0):.0f }} ms: they buy memory, and no speed. The scan kernel alone takes
# {{ alone_ms / unfused_ms:.1f }} times its bound, since PyTorch needs more than one kernel to
# discretize, and again to read out. Fusing then gains a factor of
# {{ alone_ms / first_fused_ms:.0f }}, and all the tuning after it a factor of
# {{ first_fused_ms / results.ladder_ms("shipped"):.1f }}. That is the usual order of things: the
# big win is the one that you could count.

# %% tags=["hide-input"]
figure(
    charts.speed_by_length(),
    caption="Every method in this tutorial, and the mambapy library's unfused tree, on our "
    "layer at other lengths. Once the card is busy, the lines are parallel: each is "
    "linear in L, and the contest is over the constant.",
    alt="Time against length on logarithmic axes, with a line for each method and peer.",
)

# %% [markdown]
# ## The paper's benchmark
#
# The paper times a single sequence with 1,024 channels. On an A100, it reports its kernel at 20 to
# 40 times the speed of an unfused parallel scan, and up to 7 times that of FlashAttention-2 at 32K
# tokens. Our own count said that fusion could gain up to {{ unfused_ms / floor_ms:.0f }} times over
# a *perfect* unfused scan, and real ones move several times more bytes than that, so the claim is
# plausible.
#
# On our card at 32K, mamba-ssm is {{ results.paper_speedup("unfused", of="mamba-ssm"):.0f }} times
# as fast as the unfused scan, and {{ results.paper_speedup("attention", of="mamba-ssm"):.0f }}
# times as fast as attention. Our kernel, which has to split so few rows, is
# {{ results.paper_speedup("unfused"):.0f }} and {{ results.paper_speedup("attention"):.0f }} times
# as fast. `torch.compile` fuses some of the unfused scan by itself, and we are
# {{ results.paper_speedup("unfused, compiled"):.0f }} times as fast as that.

# %% tags=["hide-input"]
figure(
    charts.paper_benchmark(),
    caption="The paper's setting, measured again. Attention's line is twice as steep as the "
    "scans', because its cost is quadratic. On short sequences the scans' lines bend, "
    "as fixed costs take over, and there attention is faster and mamba-ssm about level.",
    alt="Time against length from 512 to half a million tokens, for fused scans, unfused "
    "scans and attention.",
)

# %% [markdown]
# ## Where we lose

# %% tags=["hide"]
lost = results.losses()
headings = {"ours": "ours (ms)", "mamba-ssm": "mamba-ssm (ms)", "speedup": "our speed-up"}
where_we_lose = "In our survey of shapes, mamba-ssm was never the faster."
if len(lost):
    where_we_lose = (
        f"Called from Python, mamba-ssm is the faster in {len(lost)} of the "
        f"{len(results.tables().against_peer())} cases in our survey of shapes. With the kernels "
        f"alone, we win {(lost['kernels alone'] > 1).sum()} of those {len(lost)}. "
        f"These are the worst:\n\n{results.markdown(lost.head(5).rename(columns=headings))}"
    )

# %% [markdown]
# {{ where_we_lose }}
#
# Our lead is thinnest with one state to a channel, where there is little scanning to do, and on
# small scans, which are mostly overhead. Choosing tiles and gathering arguments takes Python
# {{ results.planning_us():.0f }} µs, far longer than such a scan. So we do it once for each shape,
# [record](kernels/mamba_kernels/_runtime/recording.py) the launches, and play them back. A call
# then keeps the CPU busy for {{ results.host_us():.0f }} µs, to mamba-ssm's
# {{ results.host_us("mamba-ssm"):.0f }} µs, though both vary a good deal on a shared machine. If
# every call has a new length, we lose. A **CUDA graph** goes further, and replays launches with no
# Python at all.
#
# The first call also compiles, which took up to {{ results.first_call_s():.0f }} s. And all these
# numbers come from one card. The kernels are compiled in our tests for Colab's T4, for an A100 and
# for AMD's MI300, but we have never run them on any of those. [The benchmarks
# page](site/pages/benchmarks.md) has every shape, and the targets that we missed.
#
# So try your own machine. This cell times our layer for about half a minute, and draws the result
# beside ours.

# %% tags=["needs-gpu"]
from figures.measure.quick import quick_benchmark

figure(
    charts.yours_beside_ours(quick_benchmark()),
    caption="Your machine beside ours. Without a GPU, this times the chunked PyTorch path.",
    alt="Time against length on this machine, beside the published measurements.",
)

# %% [markdown] tags=["remember"]
# Parallelism over time costs extra work, so buy only as much as it takes to fill the card. With
# enough rows, that is little or none. ([Module](kernels/mamba_kernels/selective/fused/plan.py),
# [tests](tests/selective/test_fused.py).)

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
# The package's [`Mamba`](kernels/mamba_kernels/nn/block.py#Mamba) also handles caches, adapters and
# packed sequences. To see that there is nothing more to its mathematics, we borrow its weights and
# write it in seven lines, around our own plain loop.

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
# In training, the block [carries recomputation further](kernels/mamba_kernels/nn/recompute.py), and
# makes $u$, $\Delta$ and the scan's output again in the backward pass. It keeps
# {{ results.kept_bytes():.1f }} bytes for each token and model dimension; the paper gives 16 for
# its block, and 32 for an attention layer with its MLP.
#
# Does a faster scan make a faster model? A training step of the 130M model goes at
# {{ results.model_speedup():.2f }} times its speed on mamba-ssm's scan. That is less than the
# kernel's own lead, because the matrix products take as long as ever. It also needs a CPU that can
# keep up with the GPU: on a slow one, both wait for Python. Replayed as CUDA graphs, which takes
# the CPU out of it, the ratio is {{ results.model_speedup(graph=True):.2f }}.
#
# ## Selective copying
#
# This task from the paper is our row of cups, in tokens. A few data tokens are scattered at random
# among noise. At the end, markers ask the model to repeat the data, in order. No single fixed
# filter can do it, because the gaps are different every time.
#
# The next cell trains two small blocks from scratch, in under a minute, on a very small version: 3
# data tokens among 24. A slow machine runs out of time before it has learned everything.

# %%
from figures.experiments.selective_copying import train_live

run = train_live()

# %% tags=["hide-input"]
figure(
    charts.selective_copying(run.history),
    caption="The model that was trained just now. It starts by guessing, and ends by recalling "
    f"{run.history['accuracy'].iloc[-1]:.0%} of the data tokens.",
    alt="The share of tokens recalled, against the training step.",
)

# %% [markdown]
# Nobody told it about dips. So let us give it one more sequence, and look at the $\Delta$ that each
# of its channels chooses.

# %%
from figures.experiments.selective_copying import accuracy, draw

trained = run.models["selective"]
example = torch.tensor([0, 0, 9, *[0] * 7, 5, *[0] * 6, 12, *[0] * 6, 1, 1, 1], device=DEVICE)
print("the model answers", trained(example[None])[0, -3:].argmax(-1).tolist())

# %% tags=["hide-input"]
figure(
    block.steps_by_channel(trained, example),
    caption="The dips that the model has learned: the stronger the colour, the longer the dip. "
    "Look at the upper rows of layer 0 for channels that stay shut through the noise, "
    "and open once for each data token.",
    alt="Two heat maps of step size, channels by tokens, one for each layer. Some channels "
    "are blank except for a stripe near each data token.",
)

# %% [markdown]
# There is our thermometer, skipping the tea. But a trained model is less tidy than a story, and
# each run differs. In those that we have looked at, the channels open two or three steps *after* a
# data token, when the convolution delivers it. And other channels do just the opposite, with long
# dips in the noise.

# %% [markdown] tags=["exercise"]
# Freeze $\Delta$ in the model that we have just trained, by zeroing the weights of `dt_proj` so
# that only the bias is left. What happens? Would a model that was *trained* with $\Delta$, $B$ and
# $C$ all fixed do any better? It would still have its convolution, and its multiplication by
# $\operatorname{silu}(z)$.

# %% [markdown] tags=["answer"]
# It loses much of what it had learned, as the cell below shows. A model trained without selection
# does far better than that, as the next figure shows, because it can still mute the noise by making
# $u$ zero there. What it cannot do is stop the clock. Its states decay through every gap, so they
# record how long ago a token came, and it has to work out the order from that. To watch both learn,
# run `train_live(control=True)`.

# %% tags=["answer"]
from copy import deepcopy

frozen = deepcopy(trained)
for layer in frozen.backbone.layers:
    torch.nn.init.zeros_(layer.mixer.dt_proj.weight)

task = partial(draw, batch=32, length=24, recall=3, device=DEVICE)
print(f"as trained: {accuracy(trained, task, batches=16):.0%}")
print(f"delta frozen: {accuracy(frozen, task, batches=16):.0%}")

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
figure(
    charts.selective_copying(),
    caption="The same block with and without selection, on the larger task. The selective model "
    "learns sooner, and it stops making mistakes.",
    alt="The share of tokens recalled against the training step, for a selective model and "
    "a fixed one.",
)

# %% tags=["hide-input"]
figure(
    charts.learned_delta(),
    caption="One sample through the larger selective model. Δ reacts to every data token, but "
    "its mean over channels falls there, because some channels take long dips in the "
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
rounds = results.load("induction_heads_training")
plain_reach = rounds.loc[rounds["penalty"] == 0, "reach"].max()
our_penalty = ""
if (rounds["penalty"] > 0).any():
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
# ([Module](kernels/mamba_kernels/nn/block.py), [tests](tests/nn/test_block.py),
# [manual](site/pages/model.md).)

# %% [markdown] page="beyond"
# # Where this leads
#
# *We have been chasing a floor that is set by exponentials. Is there a way to lower it?*
#
# Most of a modern GPU's arithmetic is in its **tensor cores**, which do nothing but multiply
# matrices, and our kernel has not touched them. On an H100 they are about fifteen times as fast as
# the ordinary units, by the figures in [the Mamba-2 authors'
# account](https://tridao.me/blog/2024/mamba2-part3-algorithm/). To use them we need a matrix, and
# we have had one since [the second chapter](#convolution-until-selection):
#
# $$
# {\color{#2589cc} h} = {\color{#d98e00} M} \, {\color{#009e73} b},
# \qquad {\color{#d98e00} M_{ts}} = a_t \, a_{t-1} \cdots a_{s+1}
# $$
#
# The trouble is that every state of every channel has its own gates, and so its own $M$. Building a
# matrix to use it once is no bargain.
#
# Mamba-2 gives something up to fix this. All $N$ states, and a whole group of channels, share a
# single $A$ and a single $\Delta$. One exponential for each step now serves them all, and so does
# one $M$. It even comes out of the sum over states:
#
# $$
# y_t = \sum_{s \le t} M_{ts} \, (C_t \cdot B_s) \, \Delta_s u_s
# $$
#
# Read $C$ as queries, $B$ as keys and $\Delta u$ as values. This is attention, with no softmax, and
# with a causal mask that fades.


# %%
def influence_matrix(a):
    t = torch.arange(len(a))
    return torch.where(t[:, None] > t, a[:, None], 1.0).cumprod(0).tril()  # products, no ratios


values, keys, queries = torch.randn(3, 8), torch.randn(16, 8), torch.randn(16, 8)
attention = influence_matrix(gates) * (queries.T @ keys)  # (8, 8), shared by all three channels

one_rate = torch.full((3, 16), -1.0)
scanned = selective_scan(values[None], dips.expand(1, 3, 8), one_rate, keys[None], queries[None])
check("with one shared A, the scan is attention", (dips * values) @ attention.T, scanned[0])

# %% [markdown]
# The whole matrix would cost $L^2$, as attention does. So cut it into blocks. A block on the
# diagonal is a chunk's effect on itself, and is small enough to multiply out. A block below the
# diagonal has a special form, because all that one chunk can tell a later one has to pass through
# the carry.

# %% tags=["hide-input"]
figure(
    influence.blocks(),
    caption="The influence matrix of twelve steps, in chunks of four. On the right is its "
    "bottom left block, taken apart. The three factors are the three stages of the "
    "chunked scan.",
    alt="A triangular matrix is cut into blocks of four by four. One block below the "
    "diagonal is shown as a column times a number times a row.",
)

# %% [markdown]
# Summarise, scan the summaries, finish: it is our chunked scan once more, with matrix products for
# the first and last stages. That is Mamba-2's algorithm, and it makes much larger states
# affordable. You have already met every part of it.

# %% [markdown] tags=["exercise"]
# Compute the eight readings in two chunks of four, with a matrix product for each chunk and no scan
# at all.

# %% [markdown] tags=["answer"]
# The product gives the states from zero, and the cumulative product of the gates says how much is
# kept of the carry.

# %% tags=["answer"]
carry, states = 0.0, []
for a, b in zip(gates.split(4), tokens.split(4), strict=True):
    states.append(influence_matrix(a) @ b + a.cumprod(0) * carry)
    carry = states[-1][-1]
check("the eight readings, one last time", torch.cat(states), readings)

# %% [markdown] tags=["remember"]
# One line, $h_t = a_t h_{t-1} + b_t$, is a thermometer, a tree, a matrix and its own backward pass.
# Which form is fastest depends on what the hardware finds dear, and you can work that out by
# counting.

# %% [markdown]
# ## Where to go next
#
# To use these kernels, see [coming from mamba-ssm](site/pages/migrating.md), [the
# model](site/pages/model.md) and [the API](site/pages/api.md). To make them faster, start from [the
# kernel notes](site/pages/kernels.md).
#
# The [Mamba paper](https://arxiv.org/abs/2312.00752) should now be an easy read; its appendix on
# the hardware-aware algorithm is our middle chapters in a page. Sasha Rush's [Mamba: The Hard
# Way](https://srush.github.io/annotated-mamba/hard.html) taught the scan by a ladder of Triton
# kernels first, and we owe that idea to it.
