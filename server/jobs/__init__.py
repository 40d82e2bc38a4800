"""Durable batch jobs: index the input, compute it in shards, assemble the output."""
