"""Jobs on several hosts, whose workers, hosts and links fail. `make test-cluster` and `make test-hosts`."""
