"""Training and evaluation of the site network, `retrieval/models/sites.onnx`."""
