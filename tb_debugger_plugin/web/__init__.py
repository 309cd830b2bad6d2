"""The HTTP routes: the classic ones, which are public, and the tab's, which are private."""
