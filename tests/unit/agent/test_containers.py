from collections import OrderedDict, namedtuple

from hypothesis import given
from hypothesis import strategies as st

from tb_debugger_plugin.agent.containers import leaves, mapped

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
