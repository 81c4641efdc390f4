//! Scales an adapter's whole change while an image is generated, as ComfyUI's `strength` does.

use std::cell::Cell;
use std::rc::Rc;

use tch::Tensor;

use super::{Adapter, Frozen};

/// The factor that all of a job's adapters share.
#[derive(Clone)]
pub struct Strength(Rc<Cell<f64>>);

impl Default for Strength {
    fn default() -> Self {
        Self(Rc::new(Cell::new(1.0)))
    }
}

impl Strength {
    /// The factor returns to 1 when the guard is dropped, also after a panic.
    pub fn hold(&self, factor: f64) -> impl Drop {
        struct Guard<'a>(&'a Cell<f64>);
        impl Drop for Guard<'_> {
            fn drop(&mut self) {
                self.0.set(1.0);
            }
        }
        self.0.set(factor);
        Guard(&self.0)
    }
}

pub(super) struct Scaled(pub Box<dyn Adapter>, pub Strength);

impl Adapter for Scaled {
    /// A layer is linear in its weight, so this holds for a DoRA too, whose change is no product of its factors.
    fn forward(&self, frozen: Frozen, x: &Tensor) -> Tensor {
        let (adapted, strength) = (self.0.forward(frozen, x), self.1.0.get());
        if strength == 1.0 { adapted } else { frozen.forward(x).lerp(&adapted, strength) }
    }
}
