from collections import OrderedDict, namedtuple

from hypothesis import given
from hypothesis import strategies as st

from tb_debugger_plugin.adapters.common.layers import named_inputs
from tb_debugger_plugin.agent.containers import leaves, mapped
from tb_debugger_plugin.agent.watch_names import watched_parts

Pair = namedtuple("Pair", "first second")
NESTS = st.recursive(
    st.integers() | st.none(),
    lambda parts: (
        st.lists(parts, max_size=3)
        | st.lists(parts, max_size=3).map(tuple)
        | st.builds(Pair, parts, parts)
        | st.dictionaries(st.sampled_from("abc"), parts).map(OrderedDict)
    ),
    max_leaves=6,
)


def is_number(item):
    return isinstance(item, int)


@given(NESTS)
def test_mapping_changes_each_leaf_in_a_copy_of_the_same_types(nest):
    before = repr(nest)
    changed = mapped(nest, is_number, lambda name, leaf: leaf + 1)
    assert list(leaves(changed, is_number)) == [(name, leaf + 1) for name, leaf in leaves(nest, is_number)]
    assert repr(mapped(changed, is_number, lambda name, leaf: leaf - 1)) == before == repr(nest)


@given(NESTS)
def test_the_same_object_comes_back_if_no_leaf_has_changed(nest):
    assert mapped(nest, is_number, lambda name, leaf: leaf) is nest


def test_a_container_that_holds_itself_is_walked_once():
    nest = {"a": [1]}
    nest["a"].append(nest)
    assert list(leaves(nest, is_number, "batch")) == [("batch.a.0", 1)]
    assert mapped(nest, is_number, lambda name, leaf: name, "batch")["a"][0] == "batch.a.0"


def test_what_is_nested_too_deep_reaches_a_watch_whole_and_is_no_input_of_a_model():
    nest = too_deep = {"a": 1}
    for _ in range(8):
        nest = {"a": nest}
    assert list(watched_parts("w", nest)) == [("w" + ".a" * 8, too_deep)]
    assert named_inputs([nest], {}, "input", is_number) == {}
    assert named_inputs([nest["a"]], {}, "input", is_number) == {"input" + ".a" * 8: 1}
