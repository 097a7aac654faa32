"""What `tune` needs for the toy back end: a bench, and one experiment."""
