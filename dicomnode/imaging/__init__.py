"""Assembles CT and PET datasets into stacks, and loads them in HU or SUVbw. Uses no storage."""
