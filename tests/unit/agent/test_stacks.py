import weakref

from tb_debugger_plugin.agent.stacks import user_variables


class Model:
    pass


def names():
    return [name for name, _ in user_variables()]


def test_reading_a_functions_variables_does_not_keep_one_alive_that_it_deletes():
    model = Model()
    alive = weakref.ref(model)
    found = names()
    del model
    assert "model" in found and alive() is None


def test_the_table_of_variables_that_a_program_holds_itself_is_left_whole():
    rate = 0.1
    config = locals()
    names()
    assert config["rate"] == rate
