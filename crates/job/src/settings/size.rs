use std::fmt;

use serde::{Deserialize, Serialize};

use super::numbers::Loose;
use super::{Count, ValueError};

/// An image's size in pixels, each side a multiple of 8 as the VAE needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "Loose", into = "Loose")]
pub struct Size {
    pub width: u32,
    pub height: u32,
}

impl TryFrom<Loose> for Size {
    type Error = ValueError;

    fn try_from(value: Loose) -> Result<Self, Self::Error> {
        let sides = match value {
            Loose::List(sides) => sides,
            Loose::Text(text) => text.split([',', 'x']).map(|side| Loose::Text(side.into())).collect(),
            side => vec![side],
        };
        let side = |side| Count::<16, 4096>::try_from(side).ok().map(Count::get).filter(|side| side % 8 == 0);
        match sides.into_iter().map(side).collect::<Vec<_>>()[..] {
            [Some(side)] => Ok(Self { width: side, height: side }),
            [Some(width), Some(height)] => Ok(Self { width, height }),
            _ => Err(ValueError::Size),
        }
    }
}

impl From<Size> for Loose {
    fn from(size: Size) -> Self {
        Self::List(vec![Self::Whole(size.width.into()), Self::Whole(size.height.into())])
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", self.width, self.height)
    }
}
