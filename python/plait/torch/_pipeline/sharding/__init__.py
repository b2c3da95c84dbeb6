"""Stages under FSDP2 or tensor parallelism.

Only peers.py is loaded by every Pipeline. The other files import DTensor or FSDP, which is slow.
"""
