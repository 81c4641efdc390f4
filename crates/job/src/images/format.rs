//! Detects image formats by their first bytes, including unsupported ones, so that an error can name them.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Jpeg,
    Png,
    Webp,
    Bmp,
    Tiff,
    Gif,
    /// HEIC or AVIF.
    Heif,
    Other(&'static str),
}

pub(super) const RAW: &str = "a camera's raw file";

impl Format {
    /// The number of leading bytes that [`Self::of`] needs.
    pub const HEAD: u64 = 32;

    pub fn of(bytes: &[u8]) -> Option<Self> {
        let has = |at: usize, mark: &[u8]| bytes.get(at..).is_some_and(|rest| rest.starts_with(mark));
        let is_brand = |brands: &[&[u8; 4]]| has(4, b"ftyp") && brands.iter().any(|brand| has(8, *brand));
        let is_tiff = [b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"].iter().any(|mark| has(0, *mark));
        // Text can start with "BM" too, but does not go on with the size of a header.
        let is_bmp =
            has(0, b"BM") && [12, 16, 40, 52, 56, 64, 108, 124].iter().any(|&size| has(14, &[size, 0, 0, 0]));
        let is_raw = is_tiff && has(8, b"CR\x02")
            || is_brand(&[b"crx "])
            || has(0, b"FUJIFILMCCD")
            || has(0, b"IIRO")
            || has(0, b"IIU\0");
        let kinds = [
            (has(0, b"\xff\xd8\xff"), Self::Jpeg),
            (has(0, b"\x89PNG\r\n\x1a\n"), Self::Png),
            (has(0, b"RIFF") && has(8, b"WEBP"), Self::Webp),
            (is_bmp, Self::Bmp),
            (is_raw, Self::Other(RAW)),
            (is_tiff, Self::Tiff),
            (has(0, b"GIF87a") || has(0, b"GIF89a"), Self::Gif),
            (
                is_brand(&[b"avif", b"avis", b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1"]),
                Self::Heif,
            ),
            (has(0, b"\xff\x0a") || has(4, b"JXL "), Self::Other("a JPEG XL image")),
            (has(4, b"jP  "), Self::Other("a JPEG 2000 image")),
            (has(0, b"8BPS\0"), Self::Other("a Photoshop document")),
        ];
        kinds.into_iter().find_map(|(applies, format)| applies.then_some(format))
    }
}
