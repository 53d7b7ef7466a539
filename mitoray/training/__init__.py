"""The stages of a run, the trial objective and the journal."""
