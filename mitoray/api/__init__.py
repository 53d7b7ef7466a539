"""The verbs, which the command line and `import mitoray` share."""
