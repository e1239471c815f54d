"""Checks against the real torch-npu wheel, with no NPU and no CANN. Run by `make test-torch-npu`.

Empty libraries in CANN's place let the wheel load. It can then make no tensor or stream, but its names,
signatures, registrations and kernels are all there.
"""

import importlib.util
import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from hyper_parallel import get_platform
from hyper_parallel.parallel import parallelize_experts
from hyper_parallel.platform import AttentionPattern
from hyper_parallel.platform.contract import run_contract
from hyper_parallel_ascend import AscendPlatform
from hyper_parallel_sim.checking import checked
from hyper_parallel_sim.runtimes import NpuRuntime, TorchNpu
from tests.backends.test_accelerators import assert_has_the_protocols, assert_stands_in_for
from tests.backends.test_training_step import train
from tests.ranks import cached_mesh, run_ranks

_ROOT = Path(__file__).parents[2]
_EMPTY_LIBRARIES = ["hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel"]


@pytest.fixture(scope="module")
def cann(tmp_path_factory):
    """An environment in which the wheel finds every library and symbol that it links."""
    folder = tmp_path_factory.mktemp("cann")
    wheel = Path(importlib.util.find_spec("torch_npu").origin).parent
    search = os.pathsep.join(map(str, [folder, wheel / "lib", Path(torch.__file__).parent / "lib"]))

    def build(name, source=""):
        command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / f"lib{name}.so"]
        subprocess.run(command, input=source, text=True, check=True)

    for name in (*_EMPTY_LIBRARIES, "ascendcl"):
        build(name)
    environment = {**os.environ, "LD_LIBRARY_PATH": search}
    binaries = [*wheel.glob("_C.*.so"), wheel / "lib" / "libtorch_npu.so"]
    linked = subprocess.run(["ldd", "-r", *binaries], env=environment, capture_output=True, text=True)
    missing = set(re.findall(r"undefined symbol: (?!_?Py)(\w+)", linked.stdout + linked.stderr))
    build("ascendcl", "".join(f"long {symbol}(void) {{ return 0; }}\n" for symbol in missing))
    return environment


def _with_the_wheel(environment, function, argument=None):
    """`function(torch_npu, argument)`, in a process of its own."""
    script = f"import {__name__} as checks; checks._call({function.__name__!r}, {argument!r})"
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, cwd=_ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def _call(name, argument):
    # The wheel refuses a CUDA build of torch, which does not matter for reading its names.
    with mock.patch.object(torch._C, "_get_accelerator", lambda: torch.device("cpu")):
        import torch_npu
    print(json.dumps(globals()[name](torch_npu, argument)), flush=True)
    os._exit(0)


def _compare_names(torch_npu, _):
    assert torch.npu is torch_npu.npu
    assert_stands_in_for(NpuRuntime(), torch_npu.npu)
    assert_has_the_protocols(torch_npu.npu)
    assert {"name", "total_memory"} <= set(dir(torch_npu._C._NPUDeviceProperties))
    inspect.signature(torch_npu.npu.utils.get_cann_version).bind()

    platform = AscendPlatform(torch_npu)
    with mock.patch.object(torch_npu.profiler, "profile", autospec=True) as profile:
        platform.profiler()
    assert {"__enter__", "__exit__", "export_chrome_trace"} <= set(dir(torch_npu.profiler.profile))
    return {
        "device": str(platform.device),
        "groups": dist.BackendConfig(platform.process_group_backend).get_device_backend_map(),
        "hccl drives": dist.Backend.backend_capability["hccl"],
        "activities": [activity.name for activity in profile.call_args.kwargs["activities"]],
        "hccl tells its timeout": hasattr(torch_npu._C._distributed_c10d.ProcessGroupHCCL, "options"),
    }


def test_the_wheel_has_every_name_and_signature_that_the_backend_uses(cann):
    assert _with_the_wheel(cann, _compare_names) == {
        "device": "npu:0",
        "groups": {"cpu": "gloo", "npu": "hccl"},
        "hccl drives": ["npu"],
        "activities": ["CPU", "NPU"],
        "hccl tells its timeout": True,
    }


def _operators_of_training():
    platform, operators = get_platform("sim-ascend"), set()
    with platform.checking(), checked(lambda operator, args, kwargs: operators.add(operator.name())):
        assert not [outcome for outcome in run_contract(platform) if outcome.error]
        for variant in ("fp32", "bf16", "offload"):
            train(platform, variant)
    return operators


def _without_kernels(torch_npu, operators):
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key

    def runs_on_the_npu(name):
        # The portable form of a foreach operator is a loop, which the capability promises not to be.
        portable = ["CompositeExplicitAutograd", "CompositeImplicitAutograd"] * ("_foreach_" not in name)
        return any(has_kernel(name, key) for key in ("PrivateUse1", "AutogradPrivateUse1", *portable))

    return [name for name in operators if not runs_on_the_npu(name)]


def test_the_wheel_has_a_kernel_for_every_operator_of_a_training_step(cann):
    used = set().union(*run_ranks(2, _operators_of_training))
    assert {"c10d::alltoall_base_", "aten::mm"} <= used
    lacking = ["aten::_foreach_div_.Tensor", "aten::_foreach_mul_.Tensor"]
    assert _with_the_wheel(cann, _without_kernels, sorted(used) + lacking) == lacking


def _grouped_products(torch_npu, _):
    """The backend's calls go through the wheel's own schemas, to its kernels that compute only shapes."""
    kernels = AscendPlatform(torch_npu).kernels
    rows, grad, weights = (
        torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in ((9, 4), (9, 6), (3, 4, 6))
    )
    ends = torch.empty(3, dtype=torch.int64, device="meta")
    found = [
        kernels.grouped_product(rows, weights, ends),
        kernels.grouped_product(grad, weights.mT, ends),
        kernels.grouped_outer_product(rows, grad, ends),
    ]
    for name in ("npu_grouped_matmul", "npu_grouped_matmul_add_"):
        real = {each.name: each for each in getattr(torch.ops.npu, name).default._schema.arguments}
        for ours in inspect.signature(getattr(TorchNpu, name)).parameters.values():
            assert real[ours.name].kwarg_only == (ours.kind is ours.KEYWORD_ONLY), ours
            assert ours.default in (ours.empty, real[ours.name].default_value), ours
        assert torch._C._dispatch_has_kernel_for_dispatch_key(f"npu::{name}", "PrivateUse1")
    return [[str(each.dtype), *each.shape] for each in found]


def test_the_wheel_takes_the_calls_of_grouped_products(cann):
    shapes = [[9, 6], [9, 4], [3, 4, 6]]
    assert _with_the_wheel(cann, _grouped_products) == [["torch.bfloat16", *shape] for shape in shapes]


def _operators_of_experts():
    # transformers would import the wheel, which does not load without its libraries.
    sys.modules["torch_npu"] = None
    from tests.parallel.test_experts import experts_of, results, routed_tokens

    module, operators = experts_of("gpt_oss").bfloat16(), set()
    parallelize_experts(module, cached_mesh()["shard"])
    inputs = [each[0] for each in routed_tokens()]
    with get_platform("sim-ascend").checking(), checked(lambda op, args, kwargs: operators.add(op.name())):
        results(module, module, *inputs)
    return operators


def test_the_wheel_has_a_kernel_for_every_operator_of_divided_experts(cann):
    used = set().union(*run_ranks(2, _operators_of_experts, fresh=True))
    assert {"c10d::alltoall_base_", "aten::sort.stable", "aten::scatter_add_"} <= used
    assert _with_the_wheel(cann, _without_kernels, sorted(used)) == []


@pytest.mark.parametrize(("has_cann", "advice"), [(False, "set_env.sh"), (True, "npu-smi")])
def test_check_says_what_is_missing(cann, has_cann, advice):
    environment = dict(cann if has_cann else os.environ)
    del environment["TORCH_DEVICE_BACKEND_AUTOLOAD"]
    command = [sys.executable, "-m", "hyper_parallel", "check", "--platform", "ascend"]
    done = subprocess.run(command, env=environment, cwd=_ROOT, capture_output=True, text=True)
    assert done.returncode == 1
    assert ("CPU build" if torch.backends.cuda.is_built() else advice) in done.stderr
    assert "Traceback" not in done.stderr and len(done.stderr.splitlines()) < 8, done.stderr


def _attention(torch_npu, _):
    """The backend's calls go through the wheel's own functions and schemas, on the meta device."""
    # The wheel's kernel for shapes would ask the NPU for its model, to choose a warning.
    torch_npu.op_plugin.meta._meta_registrations._npu_fusion_attention_warning_printed = True
    kernel, shapes = AscendPlatform(torch_npu).kernels.attention, []
    query, key = (torch.empty(9, heads, 8, dtype=torch.bfloat16, device="meta") for heads in (4, 2))
    for window in (0, 3):
        pattern = AttentionPattern((0, 4, 9), torch.empty(3), window, 0.5)
        out, statistics = kernel.forward(query, key, key, pattern)
        gradients = kernel.backward(out, (query, key, key), out, statistics, pattern)
        shapes.append([list(tensor.shape) for tensor in (out, statistics, *gradients)])
    return shapes


def test_the_wheel_takes_the_calls_of_attention(cann):
    shapes = [[9, 4, 8], [9 * 4 * 16], [9, 4, 8], [9, 2, 8], [9, 2, 8]]
    assert _with_the_wheel(cann, _attention) == [shapes, shapes]
