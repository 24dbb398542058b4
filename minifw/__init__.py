"""minifw: Caffe2's nets, operators and workspaces on a current Python."""
