"""How every digit of a sum is made, and what mends a wrong one."""
