"""Studies: algorithms × variants × environments × seeds, run through the zoo and reported."""
