//! The HTTP side: health, metrics and the status page.
