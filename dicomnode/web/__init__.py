"""The HTTP server: the JSON API, DICOMweb, the console and OHIF.

A request passes `transport`, then `middleware`, which authenticates it, then a route of `app`.
"""
