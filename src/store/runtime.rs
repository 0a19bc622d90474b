//! Runs the stores' async drivers from code that blocks, and spreads out their retries.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::runtime::{Builder, Runtime};

/// A runtime on the calling thread. Unlike tokio's own, it does not wait for a stalled name look-up when it is dropped.
pub struct BlockingRuntime(Option<Runtime>);

impl BlockingRuntime {
    pub fn new() -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build();
        Ok(Self(Some(runtime.context("cannot prepare to reach the store")?)))
    }

    pub fn block_on<T>(&self, work: impl Future<Output = T>) -> T {
        self.0.as_ref().expect("only dropping takes the runtime").block_on(work)
    }
}

impl Drop for BlockingRuntime {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

/// From half to one and a half times the delay, so that runs which failed together do not retry together.
pub fn with_jitter(delay: Duration) -> Duration {
    delay.mul_f64(0.5 + fastrand::f64())
}
