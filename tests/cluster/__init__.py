"""Jobs on several pretended hosts, whose workers and hosts fail. `make test-cluster`."""
