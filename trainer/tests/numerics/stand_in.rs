//! Checks that the stand-in card rejects what a real one would. Every test that runs on it relies on that.

use coord_proto::v1::Vendor;
use coord_trainer::torch::{
    Backend, GraphMethods, GraphPool, Stream, catch_panic, download, host_buffer, upload,
};
use tch::kind::{FLOAT_CPU, FLOAT_CUDA};
use tch::{Device, Kind, Tensor};

fn open_card() -> Backend {
    let folder = std::env::var("COORD_LIBTORCH_NVIDIA").expect("run this under tests/stand-in/run");
    // SAFETY: it only registers itself with libtorch, and is never unloaded. `Backend` then finds it by name.
    #[allow(unsafe_code)]
    std::mem::forget(unsafe { libloading::Library::new(format!("{folder}/lib/libtorch_cuda.so")) }.unwrap());
    Backend::open(Vendor::Nvidia).unwrap()
}

/// Streams a weight through a buffer twice, but leaves out one of the four waits that this needs.
fn stream_without(wait: &str) -> anyhow::Result<f64> {
    let (device, compute, copies) = (open_card().device, Stream::compute(), Stream::separate());
    let unless = |name: &str, work: &dyn Fn()| (name != wait).then(work);
    catch_panic(|| {
        let (buffer, mut staging) = (Tensor::empty([64], FLOAT_CUDA), host_buffer(64, Kind::Float, device));
        let mut sum = Tensor::zeros([], FLOAT_CUDA);
        for value in [1, 2] {
            unless("kernels", &|| copies.wait(&compute.record()));
            copies.copy(&buffer, &staging.fill_(value));
            unless("copy", &|| compute.wait(&copies.record()));
            sum += buffer.sum(None);
            unless("staging", &|| copies.record().synchronize());
        }
        copies.wait(&compute.record());
        copies.copy(&staging, &buffer);
        unless("release", &|| compute.wait(&copies.record()));
        drop(buffer);
        Ok(download(&[sum])[0].double_value(&[]))
    })
}

#[test]
#[ignore = "needs the stand-in card"]
fn the_stand_in_card_catches_each_missing_wait_between_streams() {
    // A fault lasts for the rest of the process, so each case has its own.
    if let Ok(wait) = std::env::var("WITHOUT_WAIT") {
        return println!("{:?}", stream_without(&wait).map_err(|error| error.to_string()));
    }
    for (wait, expected) in [
        ("", "Ok(192.0)"),
        ("copy", "a kernel uses memory before another stream's copy of it has ended"),
        ("kernels", "may run before a kernel that uses the same memory has ended"),
        ("staging", "the host changed pinned memory"),
        ("release", "freed before another stream's copy of it had ended"),
    ] {
        let mut itself = std::process::Command::new(std::env::current_exe().unwrap());
        let output = itself
            .args(["--ignored", "--nocapture", "each_missing_wait"])
            .env("WITHOUT_WAIT", wait)
            .output()
            .unwrap();
        let printed = String::from_utf8_lossy(&output.stdout);
        assert!(printed.contains(expected), "without {wait:?}: {printed}");
    }
}

#[test]
#[ignore = "needs the stand-in card"]
fn the_stand_in_card_is_as_strict_as_a_real_one() {
    let backend = open_card();
    let error = |work: &dyn Fn() -> Tensor| catch_panic(|| Ok(work())).unwrap_err().to_string();
    let ones = Tensor::ones([4, 4], FLOAT_CUDA);

    assert!(error(&|| &ones + Tensor::ones([4], FLOAT_CPU)).contains("same device"));
    assert!(error(&|| ones.index_select(0, &Tensor::from_slice(&[0i64]))).contains("same device"));
    assert!(error(&|| ones.mm(&ones.to_kind(Kind::Half))).contains("expected scalar type"));
    assert!(error(&|| Tensor::empty([1 << 32], FLOAT_CUDA)).contains("CUDA out of memory"));

    assert_a_capture_runs_nothing_and_refuses_to_synchronise(backend);

    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let access = maps.lines().find_map(|line| {
        let [start, end] =
            [0, 1].map(|at| usize::from_str_radix(line.split(['-', ' ']).nth(at).unwrap(), 16).unwrap());
        (start..end).contains(&ones.data_ptr().addr()).then(|| line.split(' ').nth(1).unwrap())
    });
    assert_eq!(access, Some("---s"), "the host can neither read nor write the card's memory");

    let early = ones.to_device_(Device::Cpu, Kind::Float, true, false);
    assert!(early.double_value(&[0, 0]).is_nan(), "a copy has not arrived before the host waits");
    assert_eq!(
        (&download(&[ones.shallow_clone()])[0], early.double_value(&[0, 0])),
        (&Tensor::ones([4, 4], FLOAT_CPU), 1.0)
    );

    let mut pinned = host_buffer(4, Kind::Float, backend.device).zero_();
    let on_card = upload(&pinned, backend.device);
    pinned += 1;
    assert!(error(&|| on_card.to_device(Device::Cpu)).contains("changed pinned memory"));
}

/// The real back end needs no card to load. It gets a process of its own, where it cannot affect other tests.
#[test]
fn the_real_back_end_has_the_graph_methods_that_the_stand_in_has() {
    if std::env::var_os("IS_ALONE").is_some() {
        GraphMethods::of(Vendor::Nvidia).unwrap();
        return;
    }
    let mut itself = std::process::Command::new(std::env::current_exe().unwrap());
    let printed = itself.arg("has_the_graph_methods").env("IS_ALONE", "1").output().unwrap().stdout;
    assert!(String::from_utf8_lossy(&printed).contains(" 1 passed"), "{}", String::from_utf8_lossy(&printed));
}

fn assert_a_capture_runs_nothing_and_refuses_to_synchronise(backend: Backend) {
    let (mut sum, mut step) = (Tensor::zeros([], FLOAT_CUDA), Tensor::ones([], FLOAT_CUDA));
    let capture = |work: &mut dyn FnMut()| {
        GraphPool::new(backend.vendor).unwrap().capture(|| {
            work();
            Ok(())
        })
    };
    let graph = capture(&mut || sum += &step * 2.0).unwrap();
    assert_eq!(sum.double_value(&[]), 0.0);
    let _ = step.fill_(5);
    (0..2).for_each(|_| graph.replay().unwrap());
    assert_eq!(sum.double_value(&[]), 20.0);

    let error = capture(&mut || assert_eq!(sum.double_value(&[]), 20.0)).err().unwrap();
    assert!(error.to_string().contains("not permitted when stream is capturing"), "{error}");
    let error = capture(&mut || drop(upload(&Tensor::ones([], FLOAT_CPU), backend.device))).err().unwrap();
    assert!(error.to_string().contains("would upload the same values"), "{error}");
}
