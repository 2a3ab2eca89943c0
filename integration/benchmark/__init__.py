"""The comparison that integration/bench runs. The measuring is in lab/inside/measure."""
