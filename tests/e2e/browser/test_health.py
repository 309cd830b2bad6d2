import re

from playwright.sync_api import expect
from support.harness import free_port

DEAD_RELU = """
    import torch

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden, self.relu, self.head = torch.nn.Linear(4, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1)
            torch.nn.init.constant_(self.hidden.bias, -100)

        def forward(self, inputs):
            features = self.hidden(inputs)
            features = self.relu(features)
            return self.head(features)

    model = Network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    while True:
        optimizer.zero_grad()
        (model(torch.rand(32, 4)) - torch.rand(32, 1)).square().mean().backward()
        optimizer.step()
"""


def test_a_finding_leads_to_its_source_line_and_becomes_a_breakpoint(board, launch, script, open_tab):
    launch(board, script(DEAD_RELU))
    tab = open_tab(board)
    tab.show("Health")
    tab.button("Keep training").click()

    finding = tab.find("list", "Findings").get_by_role("listitem").filter(has_text="Dead ReLUs")
    finding.get_by_role("button", name="train.py:").click()
    expect(tab.pointed_line).to_contain_text("self.hidden(inputs)")
    expect(tab.find("img", "Share of zeros: 100%", tab.find("listitem", "hidden"))).to_be_visible()

    tab.button("Make breakpoint", finding).click()
    expect(tab.stop).to_contain_text("Breakpoint at hidden")


def test_the_graphs_tab_shows_a_health_pill(start_tensorboard, python, script, context, tmp_path):
    source = """
        import sys
        import tensorflow.compat.v1 as tf
        from tensorflow.python import debug as tf_debug

        tf.disable_v2_behavior()
        values = tf.placeholder(tf.float32, [4], name="values")
        total = tf.reduce_sum(tf.log(values, name="logarithm"), name="total")
        tf.summary.FileWriter(sys.argv[1], tf.get_default_graph()).close()
        print("written")
        summaries = lambda *_: tf_debug.WatchOptions(debug_ops="DebugNumericSummary")
        session = tf_debug.GrpcDebugWrapperSession(tf.Session(), input(), watch_fn=summaries)
        session.run(total, {values: [-1, 0, 1, 2]})
    """
    program = python(script(source), tmp_path / "logs")
    program.wait_for("written")
    port = free_port()
    board = start_tensorboard(f"--debugger_data_server_grpc_port={port}", debugger_port=None)
    program.tell(f"localhost:{port}")
    program.finish()

    page = context.new_page()
    page.goto(f"{board.url}#graphs")
    expect(page.locator("g.node[data-name=logarithm]")).to_be_visible()
    page.get_by_text("Show health pills").click()
    pill = page.locator("g.health-pill").filter(has_text="NaN")
    expect(pill.first).to_contain_text(re.compile("NaN.*1"))
