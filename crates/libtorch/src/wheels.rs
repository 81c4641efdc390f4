//! Just enough of Python's packaging to find torch's wheel and the vendor libraries that it pins.

use coord_platform::System;
use url::Url;

use crate::catalog::WINDOWS_ROCM_VERSION;
use crate::{Build, LIBTORCH_VERSION};

/// `name[extras]==version`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Pin {
    pub project: String,
    pub version: String,
    pub extras: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Wheel {
    pub file_name: String,
    pub url: String,
    /// PEP 503 makes it optional, and PyTorch's index leaves it out for some wheels.
    pub sha256: Option<String>,
}

/// The wheels that a build starts from. PyTorch's Windows wheels hold CUDA themselves. AMD's ask for ROCm through a source
/// package, which would need Python to read.
pub(crate) fn first_pins(build: &Build) -> Vec<Pin> {
    let pin = |project: String, version: &str| Pin { project, version: version.into(), extras: Vec::new() };
    let rocm = build
        .family
        .iter()
        .flat_map(|family| ["core".into(), format!("libraries-{}", family.to_lowercase())]);
    let rocm = rocm.map(|part| pin(format!("rocm-sdk-{part}"), WINDOWS_ROCM_VERSION));
    rocm.chain([pin("torch".into(), LIBTORCH_VERSION)]).collect()
}

/// The pinned vendor libraries in a Linux wheel's METADATA, given the extras that were asked of it.
pub(crate) fn vendor_pins(metadata: &str, extras: &[String]) -> Vec<Pin> {
    let pin = |line: &str| {
        let requirement = line.strip_prefix("Requires-Dist:")?;
        let (requirement, marker) = requirement.split_once(';').unwrap_or((requirement, ""));
        let (name, version) = requirement.split_once("==")?;
        let (project, own_extras) = name.trim().split_once('[').unwrap_or((name.trim(), ""));
        let marker = marker.replace('"', "'");
        let asked = !marker.contains("extra ==") || extras.iter().any(|e| marker.contains(&format!("'{e}'")));
        let windows_only = marker.contains("win32") && !marker.contains("linux");
        let vendor = project.starts_with("nvidia-") || project == "cuda-toolkit";
        (asked && vendor && !windows_only).then(|| Pin {
            project: project.to_owned(),
            version: version.trim().trim_end_matches(".*").to_owned(),
            extras: own_extras.split([',', ']']).filter(|e| !e.is_empty()).map(Into::into).collect(),
        })
    };
    metadata.lines().filter_map(pin).collect()
}

/// The wheel for `pin` and this processor among the links of a project's index page (PEP 503).
/// Every build of torch has the same version, and only its label tells them apart.
pub(crate) fn choose(
    page: &str,
    page_url: &Url,
    pin: &Pin,
    build: &Build,
    architecture: &str,
) -> Option<Wheel> {
    let wheel = |link: &str| {
        let mut url = page_url.join(&link.split('"').next()?.replace("&amp;", "&")).ok()?;
        let sha256 = url.fragment().and_then(|fragment| fragment.strip_prefix("sha256=")).map(str::to_owned);
        url.set_fragment(None);
        let file_name = url.path_segments()?.next_back()?.replace("%2B", "+");
        let tags: Vec<_> = file_name.strip_suffix(".whl")?.split('-').collect();
        let (version, platform) = (tags.get(1)?.split('+').next()?, *tags.last()?);
        let same_build = pin.project != "torch" || build.is_in(tags[1]);
        let same_version =
            version.strip_prefix(&pin.version).is_some_and(|r| r.is_empty() || r.starts_with('.'));
        let runs_here = match build.system {
            _ if platform == "any" => true,
            System::Linux => platform.contains("linux") && platform.ends_with(architecture),
            System::Windows => platform == "win_amd64",
        };
        (same_version && same_build && runs_here).then(|| Wheel {
            file_name: file_name.clone(),
            url: url.into(),
            sha256,
        })
    };
    // Wheels for different Pythons hold the same libraries; the name only makes the choice stable.
    let wheels = page.split("href=\"").skip(1).filter_map(wheel);
    wheels.min_by_key(|wheel| (wheel.sha256.is_none(), wheel.file_name.clone()))
}

/// Whether a wheel's member is needed to compile against libtorch or to run it.
pub(crate) fn is_needed(member: &str, build: &Build) -> bool {
    let torch = ["torch/lib/", "torch/include/", "torch/share/"].iter().any(|dir| member.starts_with(dir));
    // Windows' import and static libraries are large, and only the compiler reads them.
    let is_unused = member.contains("torch_python") || member.ends_with(".lib") && build.name != "cpu";
    let is_vendors =
        member.starts_with("nvidia/") && member.contains("/lib/") || member.starts_with("_rocm_sdk_");
    (torch || is_vendors) && !is_unused
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pin(project: &str, version: &str, extras: &[&str]) -> Pin {
        Pin {
            project: project.into(),
            version: version.into(),
            extras: extras.iter().map(|&e| e.into()).collect(),
        }
    }

    fn build(name: &str) -> &'static Build {
        Build::named(name, System::Linux).unwrap()
    }

    #[test]
    fn each_build_takes_only_its_own_wheel_from_an_index_of_several() {
        let base = Url::parse("https://index.example/simple/torch/").unwrap();
        let link =
            |label| format!("<a href=\"torch-2.1.1{label}-cp310-cp310-linux_x86_64.whl#sha256={label}\">");
        let page = ["%2Bcpu", "%2Bcu126", "", "+rocm7.2"].map(link).concat();
        let chosen = |name| choose(&page, &base, &pin("torch", "2.1.1", &[]), build(name), "x86_64")?.sha256;
        let labels = ["cpu", "cu130", "cu126", "rocm7.2"].map(|name| chosen(name).unwrap());
        assert_eq!((labels, chosen("cu128")), (["", "", "%2Bcu126", "+rocm7.2"].map(String::from), None));
    }

    #[test]
    fn on_windows_pypis_wheel_is_only_the_cpu_build() {
        let base = Url::parse("https://index.example/simple/torch/").unwrap();
        let link = |(label, platform)| {
            format!("<a href=\"torch-2.1.1{label}-cp312-cp312-{platform}.whl#sha256={label}\">")
        };
        let page = [
            ("", "win_amd64"),
            ("+cu130", "linux_x86_64"),
            ("+cu126", "win_amd64"),
            ("%2Brocm7.13.0", "win_amd64"),
        ]
        .map(link)
        .concat();
        let chosen = |name| {
            choose(&page, &base, &pin("torch", "2.1.1", &[]), Build::named(name, System::Windows)?, "x86_64")?
                .sha256
        };
        let expected =
            [Some(""), None, Some("+cu126"), Some("%2Brocm7.13.0")].map(|label| label.map(String::from));
        assert_eq!(["cpu", "cu130", "cu126", "rocm-gfx103x"].map(chosen), expected);
    }

    #[test]
    fn only_pinned_vendor_libraries_are_followed() {
        let metadata = "Name: torch\n\
            Requires-Dist: sympy>=1.13.3\n\
            Requires-Dist: triton==3.6.0; platform_system == \"Linux\"\n\
            Requires-Dist: cuda-toolkit[cublas,cudart]==13.0.2; platform_system == \"Linux\"\n\
            Requires-Dist: nvidia-cublas==13.1.0.3.*; (sys_platform == 'linux') and extra == 'cublas'\n\
            Requires-Dist: nvidia-cuda-nvcc==13.0.88.*; (sys_platform == 'linux') and extra == 'nvcc'\n";
        assert_eq!(
            vendor_pins(metadata, &["cublas".into()]),
            [pin("cuda-toolkit", "13.0.2", &["cublas", "cudart"]), pin("nvidia-cublas", "13.1.0.3", &[])]
        );
    }

    #[test]
    fn the_wheel_matches_version_and_processor() {
        let page = r#"
            <a href="/w/torch-2.1.10-cp310-cp310-manylinux_2_28_x86_64.whl#sha256=aa">
            <a href="/w/torch-2.1.1-cp310-cp310-manylinux_2_28_aarch64.whl#sha256=bb">
            <a href="/w/torch-2.1.1-cp310-cp310-macosx_11_0_x86_64.whl#sha256=cc">
            <a href="/w/torch-2.1.1%2Brocm7.2-cp310-cp310-manylinux_2_28_x86_64.whl#sha256=dd">"#;
        let base = Url::parse("https://index.example/simple/torch/").unwrap();
        let wheel = choose(page, &base, &pin("torch", "2.1.1", &[]), build("rocm7.2"), "x86_64").unwrap();
        assert_eq!(wheel.sha256.as_deref(), Some("dd"));
        assert_eq!(
            wheel.url,
            "https://index.example/w/torch-2.1.1%2Brocm7.2-cp310-cp310-manylinux_2_28_x86_64.whl"
        );
        assert_eq!(choose(page, &base, &pin("torch", "2.2.0", &[]), build("rocm7.2"), "x86_64"), None);
    }

    #[test]
    fn a_link_without_a_hash_is_taken_unless_another_has_one() {
        let base = Url::parse("https://index.example/simple/torch/").unwrap();
        let hash = |page: &str| {
            choose(page, &base, &pin("torch", "2.1.1", &[]), build("cu130"), "x86_64").unwrap().sha256
        };
        let bare = r#"<a href="/w/torch-2.1.1-cp310-cp310-manylinux_2_28_x86_64.whl">"#;
        let hashed = r#"<a href="/w/torch-2.1.1-cp311-cp311-manylinux_2_28_x86_64.whl#sha256=aa">"#;
        assert_eq!((hash(bare), hash(&format!("{bare}{hashed}"))), (None, Some("aa".into())));
    }
}
