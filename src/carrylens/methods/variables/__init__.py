"""Learned subspaces that hold a variable."""
