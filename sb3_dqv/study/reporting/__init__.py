"""From the logs of a study to its statistics, figures and report."""
