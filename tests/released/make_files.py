"""Writes what a user of one release may have stored. Run it with that release, and PyTorch 2.11:

    TRITON_INTERPRET=1 PYTHONPATH=RELEASE/kernels python make_files.py FOLDER

A release's folder is never written again.
"""

import importlib
import inspect
import json
import sys
from pathlib import Path

import torch

import mamba_kernels as package
from mamba_kernels.nn import Mamba, MambaLM

NAMES = {
    "": "discretize scan selective_scan selective_scan_fn selective_state_update",
    ".nn": "Mamba Mamba.forward Mamba.step Mamba.allocate_inference_cache MambaLM MambaLM.forward "
    "MambaLM.generate MambaLM.from_pretrained MambaLM.save_pretrained",
    ".hf": "patch unpatch",
    ".scans.blelloch": "blelloch_scan combine up_sweep down_sweep",
    ".scans.sequential": "sequential_scan",
    ".scans.chunked": "chunked_scan split",
    ".selective.fused.plan": "plan_forward plan_backward forward_tiles backward_tiles Tile Plan",
    ".selective.fused.arguments": "saved_shape",
}


def parameters(function):
    each = inspect.signature(function).parameters.values()
    return [[x.name, x.kind.name, repr(x.default)] for x in each]


class Operators(torch.nn.Module):
    """Every forward operator, with the convolution as an export on a GPU has it."""

    def __init__(self, method):
        super().__init__()
        self.method = method

    def forward(self, x, A, B):
        ops, gates = torch.ops.mamba_kernels, x.sigmoid()
        u = ops.causal_convolution(x, A, None, None, None)
        out, state = package.selective_scan(
            u, gates, A, B, B, return_last_state=True, method=self.method
        )
        first = x[..., 0], gates[..., 0], A, B[..., 0], B[..., 0]
        stepped = package.selective_state_update(state.clone(), *first)
        return out, stepped, package.scan(gates, x, method=self.method)


def main(folder):
    torch.manual_seed(0)
    model, tokens = MambaLM(11, 4, 2, d_state=2), torch.randint(11, (2, 6))
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    model.step_function = package.selective_state_update
    torch.save(model, folder / "model.pt")
    torch.save(model.state_dict(), folder / "state_dict.pt")
    model.save_pretrained(folder / "checkpoint")
    runs = {"model": ((tokens,), model(tokens)), "generated": model.generate(tokens, 4)}

    block, L = Mamba(4, 2), torch.export.Dim("L", min=2)
    operands = [(torch.randn(1, 2, n), -torch.rand(2, 3), torch.randn(1, 3, n)) for n in (5, 7)]
    programs = {"block": (block, (torch.randn(1, 5, 4),), (torch.randn(1, 7, 4),), ({1: L},))}
    for method in ("chunked", "triton"):
        programs[method] = Operators(method), *operands, ({2: L}, None, {2: L})
    for name, (module, example, other, shapes) in programs.items():
        program = torch.export.export(module, example, dynamic_shapes=shapes)
        for node in program.graph.nodes:  # These hold paths of the machine.
            node.meta.pop("stack_trace", None)
        torch.export.save(program, folder / f"{name}.pt2")
        runs[name] = other, module(*other)
    torch.save(torch.utils._pytree.tree_map(torch.detach, runs), folder / "runs.pt")

    signatures = {}
    for module, names in NAMES.items():
        for name in names.split():
            found = importlib.import_module(f"mamba_kernels{module}")
            for step in name.split("."):
                found = getattr(found, step)
            signatures[f"mamba_kernels{module}:{name}"] = parameters(found)
    names = [x.partition("::")[2] for x in torch._C._dispatch_get_all_op_names() if "mamba_k" in x]
    ops = [getattr(torch.ops.mamba_kernels, name) for name in sorted(names)]
    schemas = [str(op.default._schema) for op in ops]
    (folder / "names.json").write_text(json.dumps({"signatures": signatures, "schemas": schemas}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
