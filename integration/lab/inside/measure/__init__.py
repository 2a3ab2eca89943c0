"""The scenarios of bench.py, and what they observe the lab with. All of it runs on node1."""
