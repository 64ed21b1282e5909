"""Thin callbacks over the plain functions that assign, refine, measure and save."""
