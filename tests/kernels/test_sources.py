"""What can be shown of the shipped kernels, and of the header that they share, with no GPU."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from agent.loop.starts import is_ladder_copy, read_kernel
from problems.catalog import builtin_names, ladder, resolve
from problems.folder import builtin_folders
from problems.joining import without_fallback
from problems.spec import Source
from sandbox.runner.warplog_cuda import HEADERS, BuildError, compile_library, find_nvcc
from sandbox.standalone import standalone
from tests.diagnosis.snippets import blocks

HERE = Path(__file__).parent
HEADER = HEADERS["warplog_hopper.cuh"]
FILES = {
    f"{name}/{path.stem}": folder.source(str(path.relative_to(folder.path))).code
    for name, folder in builtin_folders().items()
    for path in (*sorted(folder.path.glob("kernels/*.py")), folder.path / "baseline.py")
}
CUDA = {code: name for name, code in FILES.items() if "warplog_cuda" in code}  # a starter may equal its baseline
needs_nvcc = pytest.mark.skipif(not find_nvcc(), reason="needs nvcc")


class Built(Exception):
    """Ends a kernel file at its call of `build`, after which it may ask for a GPU."""


def stop_at_build(source, **defines):
    raise Built(source, defines)


@needs_nvcc
@pytest.mark.parametrize("code", CUDA, ids=CUDA.get)
def test_shipped_cuda_compiles_with_no_warning_or_serialised_wgmma(code, monkeypatch):
    monkeypatch.setitem(sys.modules, "warplog_cuda", SimpleNamespace(build=stop_at_build))
    with pytest.raises(Built) as built:
        exec(code, {})
    _, report = compile_library(*built.value.args, "90a")
    assert "registers" in report and "warning" not in report and "Performance Loss" not in report, report


@needs_nvcc
def test_the_forms_that_no_shipped_kernel_uses_assemble():
    products = "".join(
        f"wgmma<{n}, __nv_bfloat16, true, true>(d, b, b, 1); wgmma<{n}>(d, a, b, 1);" for n in range(8, 257, 8)
    )
    source = f"""#include <warplog_hopper.cuh>
    __global__ void all(const __grid_constant__ CUtensorMap map, uint64_t b, uint32_t at, float* out) {{
        float d[128] = {{}};
        uint32_t a[4] = {{}};
        tma_load(at, map, at, 1, 2, 3, 4), tma_load_multicast(at, map, at, 3, 1, 2, 3, 4), tma_store(at, map, 1, 2, 3);
        wgmma_fence(); {products} wgmma_commit(); wgmma_wait<0>();
        *out = d[0];
    }}"""
    knobs = dict.fromkeys(("N", "M", "K", "T", "BLOCK", "STAGES", "DEVICE"), 1)
    assert "registers" in compile_library(source, knobs, "90a")[1]


@needs_nvcc
def test_a_barrier_passed_by_value_does_not_compile():
    source = "#include <warplog_hopper.cuh>\n__global__ void k() { __shared__ uint64_t full; mbarrier_wait(full, 0); }"
    with pytest.raises(BuildError, match="deleted"):
        compile_library(source, {}, "90a")


def test_the_guides_list_exactly_the_headers_functions():
    listed = "".join(blocks(guide, "cuda") for guide in ("tma", "wgmma", "warp_specialisation", "dependent_launch"))
    declarations = re.findall(r"(?m)^(?!//).*?(\w+\(.*\));", listed)
    defined = re.findall(r"(?m)^(?:template .*> )?(?:WL_DEVICE \w+|CUtensorMap|void)\s(\w+\([^{]*\)) \{", HEADER)
    assert sorted(declarations) == sorted(" ".join(text.split()) for text in defined)


def test_an_export_carries_the_header_only_if_the_kernel_includes_it():
    spec = resolve("gemm")
    for rung in (ladder(spec.ref)[0], ladder(spec.ref)[-1]):
        text, names = standalone(rung.source, spec), {}
        exec(text[: text.index("build = _cuda_helper.build")], names)
        assert (HEADERS if rung.needs else {}) == names["_cuda_helper"].HEADERS
        assert (HEADER in text) == bool(rung.needs)


def test_a_rung_is_one_text_whether_it_comes_from_the_ladder_or_from_its_path():
    for name, folder in builtin_folders().items():
        for cuda in folder.path.glob("kernels/*.cu"):
            code = FILES[f"{name}/{cuda.stem}"]
            assert cuda.read_text() in code and "Path" not in code
            assert read_kernel(cuda.with_suffix(".py")).code == code


def test_a_rung_with_its_ptx_written_out_still_rests_on_the_ladder():
    spec, shipped = resolve("gemm"), FILES["gemm/04_wgmma_tma"]
    code, calls = re.subn(r"\b(mbarrier|tma|wgmma|cluster|fence|bar|tensor_map)\w*", "asm volatile", shipped)
    assert calls > 40 and is_ladder_copy(spec, Source(code=code))
    assert not is_ladder_copy(spec, Source(code=FILES["qkv/03_tensor_cores"]))


def test_a_rung_of_an_earlier_release_still_rests_on_the_ladder():
    assert is_ladder_copy(resolve("gemm"), Source(code=(HERE / "released_gemm.txt").read_text()))


def test_a_rung_without_its_fallback_still_rests_on_the_ladder():
    code = FILES["1d-occupancy-decoder/04_resident_keys"]
    assert len(without_fallback(code)) < 0.7 * len(code)
    assert is_ladder_copy(resolve("1d-occupancy-decoder"), Source(code=without_fallback(code)))


def test_every_ladder_has_a_gpu_test():
    assert all((HERE / f"test_{folder.path.name}.py").exists() for folder in builtin_folders().values())


def test_the_recorded_kernels_that_rungs_name_count_as_copies():
    named = [(spec, rung) for spec in map(resolve, builtin_names()) for rung in ladder(spec.ref) if rung.tidied_from]
    assert named
    for spec, rung in named:
        assert is_ladder_copy(spec, read_kernel(HERE.parents[1] / rung.tidied_from))
