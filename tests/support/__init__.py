"""What the tests share: servers, processes, the tab and checks."""
