"""Training the network behind `retrieval.segment_lesion`."""
