//! Reads kuryr.conf.
