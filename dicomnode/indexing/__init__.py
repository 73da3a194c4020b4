"""The durable jobs that turn stored instances into indexed cases, and their pipeline."""
