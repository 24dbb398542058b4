"""What the operating system gives: devices, cores, memory, locks, and the other processes of an MPI job."""
