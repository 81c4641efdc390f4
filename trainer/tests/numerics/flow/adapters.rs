//! Checks each adapter against a full fine-tune of the model that its file is merged into, which matches diffusers.

use coord_job::settings::{DoraReader, OutputFormat};
use coord_trainer::state::State;
use serde_json::json;
use tch::Tensor;

use super::{FlowCase, on_cpu, small_cases};
use crate::adapters::{merge_into_model, read};
use crate::case::relative_error;
use crate::outputs::export;
use crate::parity::assert_close;

fn backward(case: &FlowCase, state: &State) {
    let networks = case.networks(state, on_cpu());
    case.flow_samples().chunks(1).for_each(|pass| drop(networks.forward_backward(pass, true, 1.0).unwrap()));
}

#[test]
fn lokr_loha_and_dora_equal_their_merged_files_in_predictions_and_gradients() {
    let adapters = [
        json!({"kind": "lokr", "dora": true}),
        json!({"kind": "lokr", "factor": 2, "full_matrix": true}),
        json!({"kind": "loha"}),
        json!({"dora": true}),
    ];
    for (mut case, mut lora) in
        adapters.iter().flat_map(|lora| small_cases().map(|case| (case, lora.clone())))
    {
        (lora["rank"], lora["alpha"], lora["targets"]) = (2.into(), 3.into(), "all".into());
        case.case.job.manifest.settings.lora = serde_json::from_value(lora.clone()).unwrap();
        let (state, folder) = (case.perturbed(), tempfile::tempdir().unwrap());
        let predicted = case.predictions(&case.networks(&state, on_cpu()));
        let [.., (file, whole, weights)] = [DoraReader::Comfyui, DoraReader::Lycoris].map(|reader| {
            case.case.job.manifest.settings.output.dora_for = reader;
            let file = read(&export(&mut case.case, &state, OutputFormat::File, folder.path()));
            file.values().for_each(|tensor| drop(tensor.set_requires_grad(true)));
            let (whole, weights) = merge_into_model(&mut case.case, &state, &file, reader);
            let error = relative_error(&case.predictions(&case.networks(&whole, on_cpu())), &predicted);
            assert_close(&case, &format!("{lora} in {reader:?}"), error);
            (file, whole, weights)
        });
        [&state, &whole].into_iter().for_each(|state| backward(&case, state));
        for (position, weight) in weights {
            (weight * whole.parameters.leaf_at(position).grad()).sum(None).backward();
        }
        let expected =
            Vec::from_iter(state.parameters.list.iter().map(|own| file[&own.name].grad().flatten(0, -1)));
        assert_close(
            &case,
            &format!("{lora}'s gradient"),
            relative_error(&state.parameters.grad, &Tensor::cat(&expected, 0)),
        );
    }
}
