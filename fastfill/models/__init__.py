"""Networks, and the file that stores one."""
