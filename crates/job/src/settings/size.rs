use std::fmt;

use serde::{Deserialize, Serialize};

use super::numbers::RawValue;
use super::{Count, ValueError};

/// An image's size in pixels, each side a multiple of 8 as the VAE needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "RawValue", into = "RawValue")]
pub struct Size {
    pub width: u32,
    pub height: u32,
}

impl TryFrom<RawValue> for Size {
    type Error = ValueError;

    fn try_from(value: RawValue) -> Result<Self, Self::Error> {
        let sides = match value {
            RawValue::List(sides) => sides,
            RawValue::Text(text) => text.split([',', 'x']).map(|side| RawValue::Text(side.into())).collect(),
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

impl From<Size> for RawValue {
    fn from(size: Size) -> Self {
        Self::List(vec![Self::Integer(size.width.into()), Self::Integer(size.height.into())])
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", self.width, self.height)
    }
}
