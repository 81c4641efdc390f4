use std::fs;
use std::process::Command;

use super::*;
use crate::selection::select;
use crate::{DeviceOptions, SelectionError};

const MIB: u64 = 1 << 20;

/// A fake sysfs and /dev in a temporary folder.
struct FakeMachine {
    root: tempfile::TempDir,
    nodes: u32,
}

impl FakeMachine {
    fn new() -> Self {
        Self { root: tempfile::tempdir().unwrap(), nodes: 0 }
    }

    fn write(&self, path: &str, text: impl ToString) {
        let path = self.root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text.to_string() + "\n").unwrap();
    }

    fn node(mut self, properties: &str) -> Self {
        self.write(&format!("sys/class/kfd/kfd/topology/nodes/{}/properties", self.nodes), properties);
        self.nodes += 1;
        self
    }

    fn cpu(self) -> Self {
        self.node("cpu_cores_count 16\nsimd_count 0\ngfx_target_version 0\ndrm_render_minor 0")
    }

    /// `memory` is total, used and GTT, in MiB.
    fn radeon(self, target: u32, unique_id: u64, memory: [u64; 3]) -> Self {
        let minor = 127 + self.nodes;
        for (file, mib) in ["vram_total", "vram_used", "gtt_total"].iter().zip(memory) {
            self.write(&format!("sys/class/drm/renderD{minor}/device/mem_info_{file}"), mib * MIB);
        }
        self.write("dev/kfd", "");
        self.write(&format!("dev/dri/renderD{minor}"), "");
        self.node(&format!(
            "cpu_cores_count 0\nsimd_count 192\ngfx_target_version {target}\nvendor_id 4098\n\
             drm_render_minor {minor}\nlocal_mem_size 0\nunique_id {unique_id}"
        ))
    }

    fn nvidia(self) -> Self {
        self.nvidia_with(&[])
    }

    fn nvidia_with(self, options: &[&str]) -> Self {
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/src/discovery/nvml_stand_in.c");
        let library = self.root.path().join("nvml.so");
        assert!(
            Command::new("cc")
                .args(["-shared", "-fPIC", source, "-o"])
                .arg(library)
                .args(options)
                .status()
                .unwrap()
                .success()
        );
        self
    }

    fn discover(&self, environment: &[(&str, &str)]) -> Discovery {
        let environment = environment.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        Machine { root: self.root.path().into(), nvml_library: self.root.path().join("nvml.so"), environment }
            .discover()
    }

    fn visible(&self, environment: &[(&str, &str)]) -> Vec<String> {
        self.discover(environment).cards.iter().filter(|card| card.obstacle.is_none()).map(Card::id).collect()
    }
}

fn xtx_beside_an_igpu() -> FakeMachine {
    FakeMachine::new().cpu().radeon(100306, 0, [512, 20, 31000]).radeon(110000, 0xabc, [24560, 900, 31000])
}

fn chosen(found: &Discovery, devices: &[&str]) -> Result<Vec<String>, SelectionError> {
    let requests = devices.iter().map(|device| device.parse().unwrap()).collect();
    let candidates = select(found, &DeviceOptions { requests, ..Default::default() })?;
    Ok(candidates.iter().map(|candidate| candidate.id()).collect())
}

#[test]
fn an_integrated_gpu_is_used_only_on_request() {
    let found = xtx_beside_an_igpu().discover(&[]);
    assert_eq!(chosen(&found, &[]).unwrap(), ["amd:1"]);
    assert_eq!(chosen(&found, &["amd:0", "amd:GPU-0000000000000ABC"]).unwrap(), ["amd:0", "amd:1"]);

    let xtx = &found.cards[1];
    assert_eq!((xtx.amd_target.as_deref(), xtx.free_bytes), (Some("gfx1100"), (24560 - 900) * MIB));
    assert_eq!(xtx.isolation, [("ROCR_VISIBLE_DEVICES", "GPU-0000000000000abc".into())]);
}

#[test]
fn an_apu_is_known_by_its_target_or_else_by_its_memory() {
    let machine = FakeMachine::new().radeon(110501, 0, [65536, 0, 31000]).radeon(130000, 0, [512, 0, 16000]);
    assert!(machine.discover(&[]).cards.iter().all(|card| card.integrated));
}

#[test]
fn a_6800_xt_without_a_uuid_is_named_by_its_place_among_the_cards_that_open() {
    let machine =
        FakeMachine::new().cpu().radeon(90010, 7, [65520, 0, 0]).radeon(100300, 0, [16368, 0, 16000]);
    fs::remove_file(machine.root.path().join("dev/dri/renderD128")).unwrap();
    let [withheld, xt] = &machine.discover(&[]).cards[..] else { panic!() };
    assert_eq!(withheld.amd_target.as_deref(), Some("gfx90a"));
    assert!(withheld.obstacle.as_ref().unwrap().contains("/dev/dri/renderD128 does not open"));
    assert_eq!((xt.id(), xt.integrated), ("amd:1".into(), false));
    assert_eq!(xt.isolation, [("ROCR_VISIBLE_DEVICES", "0".into())]);
}

#[test]
fn an_old_kernel_with_missing_keys_still_gives_a_card() {
    let machine = FakeMachine::new().cpu().node("simd_count 256\nnonsense\nvendor_id x");
    machine.write(
        "sys/class/kfd/kfd/topology/nodes/1/mem_banks/0/properties",
        "heap_type 1\nsize_in_bytes 4096",
    );
    let [card] = &machine.discover(&[]).cards[..] else { panic!() };
    assert_eq!((card.total_bytes, &card.amd_target, &card.uuid), (4096, &None, &None));
}

#[test]
fn nvidia_cards_report_free_memory_and_a_lost_one_hides_no_other() {
    let [t4, lost, rtx] = &FakeMachine::new().nvidia().discover(&[]).cards[..] else { panic!() };
    assert_eq!(t4.hardware, Hardware::Nvidia { driver_cuda: (12, 2), capability: (7, 5) });
    assert_eq!(t4.isolation, [("CUDA_VISIBLE_DEVICES", "GPU-aaaa1111-0000".into())]);
    assert!(lost.obstacle.as_ref().unwrap().contains("dropped off the bus"));
    assert_eq!((rtx.total_bytes, rtx.free_bytes), (12288 * MIB, 11806 * MIB));
}

#[test]
fn inherited_filters_are_honoured_on_a_mixed_box() {
    let machine = xtx_beside_an_igpu().nvidia();
    assert_eq!(machine.visible(&[]), ["nvidia:0", "nvidia:2", "amd:0", "amd:1"]);
    assert_eq!(machine.visible(&[("CUDA_VISIBLE_DEVICES", "")]), [""; 0]);
    let by_bus = [("CUDA_VISIBLE_DEVICES", "0,9,2"), ("CUDA_DEVICE_ORDER", "PCI_BUS_ID")];
    assert_eq!(machine.visible(&by_bus), ["nvidia:0", "amd:0"]);
    let both =
        [("CUDA_VISIBLE_DEVICES", "GPU-bbbb"), ("ROCR_VISIBLE_DEVICES", "1,0"), ("HIP_VISIBLE_DEVICES", "0")];
    assert_eq!(machine.visible(&both), ["nvidia:2", "amd:1"]);
}

#[test]
fn asking_for_a_card_that_is_not_there_names_the_cause() {
    let found = xtx_beside_an_igpu().discover(&[]);
    let error = |devices: &[&str]| chosen(&found, devices).unwrap_err().to_string();
    assert!(error(&["nvidia:0"]).starts_with("nvidia:0 cannot be used: NVIDIA's driver is not installed"));
    assert!(
        error(&["amd:2"]).ends_with("this machine has amd:0 (AMD GPU (gfx1036)), amd:1 (AMD GPU (gfx1100))")
    );
    assert_eq!(error(&["amd:1", "amd:1"]), "amd:1 is named twice; a GPU takes one trainer");
}

#[test]
fn a_radeons_runtime_sees_the_cards_that_rccl_may_pair_it_with() {
    let machine =
        xtx_beside_an_igpu().radeon(110000, 0, [24560, 0, 31000]).radeon(110000, 0xdef, [24560, 0, 31000]);
    let cards = machine.discover(&[("ROCR_VISIBLE_DEVICES", "0,1,2")]).cards;
    let only_the_first = ("HIP_VISIBLE_DEVICES", "0".to_owned());
    assert_eq!(cards[0].isolation, [("ROCR_VISIBLE_DEVICES", "0".into())]);
    assert_eq!(
        cards[1].isolation,
        [("ROCR_VISIBLE_DEVICES", "GPU-0000000000000abc,2".into()), only_the_first.clone()]
    );
    assert_eq!(
        cards[2].isolation,
        [("ROCR_VISIBLE_DEVICES", "2,GPU-0000000000000abc".into()), only_the_first]
    );
}

#[test]
fn a_number_that_cuda_may_read_as_another_card_gets_a_message() {
    let machine = FakeMachine::new().nvidia();
    let [t4, _, rtx] = &machine.discover(&[("CUDA_VISIBLE_DEVICES", "0")]).cards[..] else { panic!() };
    assert!(
        [t4, rtx].iter().all(|card| card.obstacle.as_ref().unwrap().contains("CUDA_DEVICE_ORDER=PCI_BUS_ID"))
    );
    assert_eq!(machine.visible(&[("CUDA_VISIBLE_DEVICES", "2,1,0")]), ["nvidia:0", "nvidia:2"]);
}

#[test]
fn mig_slices_take_the_place_of_their_card() {
    let machine = FakeMachine::new().nvidia_with(&["-DMIG"]);
    assert_eq!(machine.visible(&[]), ["nvidia:0", "nvidia:3", "nvidia:4"]);
    assert_eq!(machine.visible(&[("CUDA_VISIBLE_DEVICES", "MIG-eeee5555-0000")]), ["nvidia:4"]);
    assert_eq!(machine.visible(&[("CUDA_VISIBLE_DEVICES", "GPU-cccc")]), ["nvidia:3", "nvidia:4"]);
    let slice = &machine.discover(&[]).cards[4];
    assert_eq!(slice.isolation, [("CUDA_VISIBLE_DEVICES", "MIG-eeee5555-0000".into())]);
    assert_eq!(slice.hardware, Hardware::Nvidia { driver_cuda: (12, 2), capability: (8, 0) });
    assert_eq!(slice.total_bytes, 9856 * MIB);
}
