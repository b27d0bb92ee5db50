"""Studies: `spec` and `arms` read a study file, `running` trains its runs, and `reporting` sums them up."""
