"""The onnx package's own node tests, for every op and type that is claimed.

A case is selected by what its model holds: see `is_claimed`. Four are left out by name, and one is held to
onnxruntime's result instead of its own.
"""

import inspect
import re
import warnings
from collections import defaultdict

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.backend.test.loader import load_model_tests

import meganeura as mn
from meganeura.interop.onnx import load_onnx
from meganeura.interop.onnx.files import TYPES, type_name
from meganeura.interop.onnx.schemas import value_of
from meganeura.interop.operators import OPERATORS, OPSETS, find
from meganeura.interop.operators.integers import SMALL
from tests.support import GPU, ROOT

PAGE = (ROOT / "docs/reference/support.md").read_text(encoding="utf-8")
# The page's list of attributes that are refused.
REFUSED = {
    "to": lambda op, value: value not in TYPES,
    "dtype": lambda op, value: value not in TYPES,
    "stash_type": lambda op, value: value != 1,
    "softmax_precision": lambda op, value: type_name(value) not in TYPES,
    "reduction": lambda op, value: op.startswith("Scatter") and value == "mul",
    "coordinate_transformation_mode": lambda op, value: value == "tf_crop_and_resize",
    "seed": lambda op, value: True,
}
# It counts what ceil_mode reads beyond the padding, which neither onnxruntime nor PyTorch does.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
# These ask for the rounding errors of one implementation, and are not counted: 2·10⁻⁷ where the result is exactly 0,
# and quotients that lie on a tie between two integers only after they are rounded to float32.
NOISY = {
    "test_dft_inverse",
    "test_dft_inverse_opset19",
    "test_dynamicquantizelinear",
    "test_dynamicquantizelinear_expanded",
}


def nodes_of(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_of(attribute.g)


def opset_of(model):
    """A case has the opset in which its op last changed, so one that is older than ours may hold for ours too."""
    opset = next((x.version for x in model.opset_import if x.domain in ("", "ai.onnx")), 0)
    if 0 < opset < OPSETS[0] and all(node.op_type in OPERATORS for node in model.graph.node):
        changed = max(onnx.defs.get_schema(node.op_type, OPSETS[0]).since_version for node in model.graph.node)
        return OPSETS[0] if changed <= opset else opset
    return opset


def array_of(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def plain(x):
    """NumPy has no integers of less than a byte."""
    return x.astype(np.int8) if x.dtype.kind == "V" else x


def is_claimed(case):
    """Claimed ops, opsets, attributes and types; no empty result; numbers that fit in 32 bits; the usual tolerance."""
    graph = case.model.graph
    nodes, values = list(nodes_of(graph)), [*graph.input, *graph.output]
    attributes = [x for node in nodes for x in node.attribute]
    types = [x.type.tensor_type.elem_type for x in values] + [x.t.data_type for x in attributes if x.HasField("t")]
    if (
        opset_of(case.model) not in OPSETS
        or any(node.domain or node.op_type not in OPERATORS for node in nodes)
        or any(
            x.name in REFUSED and REFUSED[x.name](node.op_type, value_of(x.name, x))
            for node in nodes
            for x in node.attribute
        )
        or case.atol < 1e-7
        or case.name in NOISY
        or any(type_name(number) not in TYPES for number in types)
    ):
        return False
    if settings_of(case.model) & {value.name for x in attributes for value in x.g.input}:
        return False  # a shape would depend on a loop's step
    inputs, outputs = case.data_sets[0]
    data = [array_of(x) for x, value in zip(inputs, values) if value.name not in settings_of(case.model)]
    results, kind = list(map(array_of, outputs)), type_name(graph.output[0].type.tensor_type.elem_type)
    casts_floats = nodes[-1].op_type.startswith("Cast") and data and data[0].dtype.kind == "f"
    if casts_floats and kind in SMALL and not np.isin(np.trunc(data[0]), SMALL[kind]).all():
        return False  # which the standard leaves undefined
    return all(x.size for x in results) and all(
        map(fits_32_bits, [*data, *(x for x in results if x.dtype.kind != "f")])
    )


def fits_32_bits(x):
    return np.array_equal(x, x.astype(np.float32 if x.dtype.kind == "f" else np.int32), equal_nan=True)


def settings_of(model):
    """The values that set shapes. Shapes are static, so a case's inputs among them are stored in its model."""
    fixed, opset = set(), opset_of(model)

    def visit(graph):
        for node in reversed(graph.node):
            for branch in (x.g for x in node.attribute):
                fixed.update(inner.name for inner, outer in zip(branch.output, node.output) if outer in fixed)
                visit(branch)
            for i, name in enumerate(node.input):
                kind = find(node.op_type, opset).input(i).kind
                if kind == "Fixed" or (kind != "Like" and fixed.intersection(node.output)):
                    fixed.add(name)

    visit(model.graph)
    return fixed - {""}


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return [case for case in load_model_tests(kind="node") if is_claimed(case)]


def check(case, device, path, folded):
    """With `folded`, all inputs are constants, so that the host computes the case."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    inputs, expected = ([array_of(x) for x in values] for values in case.data_sets[0])
    given = dict(zip([value.name for value in model.graph.input], inputs))
    if case.name == DISPUTED:
        expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, given)
    model.opset_import[0].version = opset_of(model)
    for name in list(given) if folded else settings_of(model) & given.keys():
        constant = onnx.helper.make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(given.pop(name)))
        model.graph.node.insert(0, constant)
        model.graph.input.remove(next(value for value in model.graph.input if value.name == name))
    onnx.save(model, path)
    module, empty = load_onnx(path), {name: given.pop(name) for name in list(given) if not given[name].size}
    program = mn.compile(lambda **inputs: module(**inputs, **empty), device, training=True)
    results = program(**{name: plain(x) for name, x in given.items()})
    for result, value in zip(results.values() if len(expected) > 1 else [results], map(plain, expected), strict=True):
        assert (result.shape, result.dtype.kind) == (value.shape, value.dtype.kind.replace("u", "i"))
        if value.dtype.kind == "f":
            np.testing.assert_allclose(result, value, rtol=case.rtol, atol=case.atol)
        else:
            np.testing.assert_array_equal(result, value)


@pytest.mark.parametrize(
    ("device", "folded"),
    [
        ("reference", False),
        pytest.param("reference", True, marks=pytest.mark.slow),
        pytest.param("cpu", False, marks=pytest.mark.slow),
        pytest.param(GPU, False, marks=pytest.mark.slow),
    ],
)
def test_node_cases(cases, device, folded, tmp_path):
    failures = []
    for case in cases:
        try:
            check(case, device, tmp_path / "case.onnx", folded)
        except Exception as error:
            failures.append(f"{case.name}: {error!r:.300}")
    assert not failures, f"{len(failures)} of {len(cases)} failed:\n" + "\n".join(failures)


def test_every_op_has_a_case(cases):
    known = {op for op in OPERATORS if onnx.defs.has(op)}
    assert {node.op_type for case in cases for node in nodes_of(case.model.graph)} == known


def test_the_page_gives_the_ops_and_the_count(cases):
    listed = re.findall(r"^- \*\*[\w ]+:\*\* (.*(?:\n  .*)*)", PAGE, re.MULTILINE)
    assert sorted(re.findall(r"\w+", " ".join(listed))) == sorted(OPERATORS)
    assert f"{len(OPERATORS)} ops" in PAGE and f"opsets {OPSETS[0]} to {OPSETS[-1]}" in PAGE
    assert all(f"`{name}" in PAGE for name in REFUSED)
    version, count = re.search(r"onnx (\d+\.\d+), ([\d,]+) of", PAGE).groups()
    # Each release of onnx has more cases.
    assert count == f"{len(cases):,}" or not onnx.__version__.startswith(f"{version}.")


def test_signatures_follow_the_schemas():
    """At each opset a function takes all of its op's inputs, and has the standard's defaults."""
    seen = defaultdict(set)
    for op in OPERATORS.keys() - {"Constant", "If"}:
        for opset in (x for x in OPSETS if onnx.defs.has(op, x)):
            schema, function = onnx.defs.get_schema(op, opset), find(op, opset).function
            parameters = inspect.signature(function).parameters
            inputs = [x.kind for x in parameters.values() if x.kind != x.KEYWORD_ONLY]
            assert len(schema.inputs) <= len(inputs) or inspect.Parameter.VAR_POSITIONAL in inputs, (op, opset)
            for name, attribute in schema.attributes.items():
                if name not in parameters:
                    seen[name].add(op)
                elif attribute.default_value.type and (op, name) != ("Dropout", "ratio"):  # which has no effect there
                    default = value_of(name, attribute.default_value)
                    assert parameters[name].default == pytest.approx(default), (op, opset, name)
    # Any other attribute would be refused for no reason that the page gives.
    assert all(f"`{name}" in PAGE for name in seen), dict(seen)
