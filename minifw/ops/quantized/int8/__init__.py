"""Caffe2's Int8 family, whose blobs carry their own scale and zero point."""
