//! What a session records, when it does, and how much.

use std::thread;
use std::time::Duration;

use hotloop::parallel::Parallel;
use hotloop::profile::{self, Profiler};
use hotloop::{DType, Device, Execution, Modes, Step, Stream, Tensor, Worker};
use serde_json::Value;

use super::{AWKWARD, Trace, alone, profiled, trainer};
use crate::support::child::in_child;
use crate::support::{Outcome, assert_fails, delay};

on_each_device! {
    fn a_step_captured_before_profiling_is_traced_each_time(_) {
        alone(|folder| {
            let (mut step, x) = (Step::new(|[x]| x.add(1.0)), Tensor::from_slice(&[0.0f32; 10], [10])?);
            step.run([&x])?;
            for _ in 0..2 {
                let mut results = Vec::new();
                let (profile, _) = profiled(Profiler::new(), || {
                    results = (0..3).map(|_| step.run([&x])).collect::<Result<_, _>>()?;
                    Ok(())
                })?;
                let trace = Trace::of(&profile, folder)?;
                assert_eq!(trace.with(&[("cat", "replay")]).len(), 3);
                assert_eq!(trace.with(&[("cat", "kernel"), ("shapes", "f32[10]")]).len(), 3);
                results.push(step.run([&x])?);
                for y in results {
                    assert_eq!(y.to_vec::<f32>()?, [1.0; 10]);
                }
            }
            Ok(())
        })?;
    }

    fn work_is_named_by_operation_layer_and_phase(_) {
        alone(|folder| {
            for execution in [Execution::Replay, Execution::Eager, Execution::Stepwise] {
                let (step, batch) = trainer("dense")?;
                let mut step = step.execution(execution);
                let train = || (0..9).try_for_each(|_| Ok(step.run(batch.each_ref()).map(drop)?));
                let (profile, device) = profiled(Profiler::new().skip(2).take(4), train)?;
                assert_eq!((profile.steps(), profile.dropped(), profile.notes()), (4, 0, &[][..]));
                assert!(device.named_ms >= 0.999 * device.busy_ms);

                // Two matmuls forward; backward, two for the weights and one for the hidden layer.
                let flops = 2.0 * 32.0 * 64.0 * 64.0;
                for (phase, each_step) in [("forward", 2), ("backward", 3)] {
                    let rows = device.operations.iter().filter(|row| row.phase == phase && row.flops == flops * row.calls as f64);
                    assert_eq!(rows.clone().map(|row| row.calls).sum::<u64>(), 4 * each_step);
                    assert!(rows.clone().all(|row| row.layer.ends_with(".dense") && row.floor_ms > Some(0.0)));
                }
                assert!(device.operations.iter().any(|row| row.layer == "blocks.*.dense"));
                let to_win = device.operations.iter().filter(|row| row.floor_ms.is_some()).map(|row| row.to_win_ms());
                assert!(to_win.rev().is_sorted());

                let trace = Trace::of(&profile, folder)?;
                let kernels = trace.with(&[("cat", "kernel"), ("phase", "backward"), ("layer", "blocks.1.dense")]);
                assert!(kernels.iter().any(|own| own["args"]["shapes"].as_str().is_some_and(|own| own.contains("32,64]"))));
                let updates = trace.with(&[("cat", "kernel"), ("phase", "optimizer")]);
                let time = |event: &Value, name| event[name].as_f64().unwrap();
                let in_each = trace.with(&[("cat", "step")]).into_iter().map(|step| {
                    let (start, end) = (time(step, "ts"), time(step, "ts") + time(step, "dur"));
                    updates.iter().filter(|own| (start..end).contains(&time(own, "ts"))).count()
                });
                assert!(!updates.is_empty() && in_each.eq([updates.len() / 4; 4]));
                assert!(!trace.with(&[("ph", "C"), ("name", "live memory")]).is_empty());
                let ids = |end| Vec::from_iter(trace.with(&[("ph", end)]).iter().map(|arrow| &arrow["id"]));
                assert!(ids("s").len() >= 4 && ids("s") == ids("f"));
            }
            Ok(())
        })?;
    }

    fn an_fp8_matmul_is_set_against_the_ceiling_of_fp8(_) {
        alone(|folder| {
            let mut step = Step::new(|[x]| {
                let _modes = Modes::current().with_fp8(true).enter();
                x.linear(x, None)
            })
            .force_fp8();
            let x = Tensor::normal([256, 256], 0.0, 1.0)?.cast(DType::Bf16)?;
            profiled(Profiler::new(), || Ok(step.run([&x]).map(drop)?))?.0.write(folder)?;
            let trace: Value = serde_json::from_slice(&std::fs::read(folder.join("trace.json"))?)?;
            let ceilings = trace["hotloop"]["devices"][0]["flops_per_s"].as_object().ok_or("no ceilings")?;
            assert_eq!(Vec::from_iter(ceilings.keys()), ["fp8"]);
            Ok(())
        })?;
    }

    fn profiling_changes_no_result(device) {
        alone(|_| {
            let losses = || -> Outcome<Vec<f32>> {
                let _worker = Worker::on(device).seed(3).bind()?;
                let (mut step, batch) = trainer("dense")?;
                let mut losses = Vec::new();
                for _ in 0..12 {
                    losses.push(step.run(batch.each_ref())?.add(Tensor::normal([], 0.0, 1.0)?)?.item()?);
                }
                Ok(losses)
            };
            let (plain, peak) = (losses()?, device.memory()?.peak);
            assert!(!std::fs::read_to_string("/proc/self/maps")?.contains("cupti"));
            let session = Profiler::new().skip(7).take(2).start()?;
            assert_eq!(losses()?, plain);
            assert_eq!((session.finish()?.steps(), device.memory()?.peak), (2, peak));
            Ok(())
        })?;
    }

    fn workers_that_wait_for_each_other_are_profiled_together(device) {
        alone(|_| {
            let session = Profiler::new().skip(7).take(4).start()?;
            let devices = [device, if device.is_cuda() { device } else { Device::CPU }];
            Parallel::on(devices).seed(1).time_limit(Duration::from_secs(60)).run(|| {
                let (mut step, batch) = trainer("dense").unwrap();
                (0..14).try_for_each(|_| step.run(batch.each_ref()).map(drop))
            })?;
            let profile = session.finish()?;
            println!("{profile:#}");
            assert!(profile.steps() == 4 && devices.iter().all(|own| profile.devices().iter().any(|seen| seen.device == *own)));
            for device in profile.devices() {
                assert!(device.operations.iter().any(|row| row.phase == "collective" && row.floor_ms.is_none()));
            }
            Ok(())
        })?;
    }

    fn overlapping_work_counts_once(device) {
        alone(|folder| {
            let streams = [Stream::new(device)?, Stream::new(device)?];
            delay(&streams[0], 0)?;
            let (profile, summary) = profiled(Profiler::new(), || streams.iter().try_for_each(|own| delay(own, 100)))?;
            let trace = Trace::of(&profile, folder)?;
            let [first, second] = trace.with(&[("cat", "kernel")])[..] else { panic!("expected two kernels") };
            let ms = |event: &Value, name| event[name].as_f64().unwrap() / 1e3;
            let end = |event| ms(event, "ts") + ms(event, "dur");
            assert!(first["tid"] != second["tid"] && ms(first, "dur") >= 99.0 && ms(second, "ts") < end(first));
            assert!((summary.busy_ms - (end(first).max(end(second)) - ms(first, "ts"))).abs() < 1e-3);
            assert!((summary.operations.iter().map(|row| row.time_ms).sum::<f64>() - summary.busy_ms).abs() < 1e-3);
            assert_eq!(summary.named_ms, 0.0);
            Ok(())
        })?;
    }

    fn a_long_run_keeps_whole_steps_and_counts_the_rest(_) {
        alone(|folder| {
            let (mut step, x) = (Step::new(|[x]| x.add(1.0)), Tensor::from_slice(&[0.0f32; 10], [10])?);
            let run = || (0..3000).try_for_each(|_| Ok(step.run([&x]).map(drop)?));
            let (profile, device) = profiled(Profiler::new().limit(500), run)?;
            assert!((10..250).contains(&profile.steps()) && profile.dropped() > 3000);
            assert!(profile.to_string().contains(&format!("{} more were dropped", profile.dropped())));
            let sums = device.operations.iter().filter(|row| row.shapes == "f32[10]");
            assert_eq!(sums.map(|row| row.calls).sum::<u64>(), profile.steps());
            assert!(Trace::of(&profile, folder)?.with(&[("ph", "X")]).len() <= 1000);
            Ok(())
        })?;
    }
}

#[test]
fn a_programs_own_marks_replace_those_of_its_steps() -> Outcome {
    alone(|folder| {
        let _worker = Worker::on(Device::CPU).bind()?;
        let (mut step, x) = (Step::new(|[x]| x.add(1.0)), Tensor::from_slice(&[0.0f32], [1])?);
        let (profile, _) = profiled(Profiler::new().skip(8).take(2), || {
            for update in 0..12 {
                let outer = profile::range(&format!("update {update}"));
                for _ in 0..3 {
                    let _inner = profile::range("part");
                    step.run([&x])?;
                }
                drop(outer);
                profile::step();
            }
            Ok(())
        })?;
        let trace = Trace::of(&profile, folder)?;
        let names = Vec::from_iter(trace.with(&[("cat", "range")]).iter().map(|range| range["name"].clone()));
        assert_eq!(names, ["update 8", "part", "part", "part", "update 9", "part", "part", "part"]);
        Ok(())
    })
}

#[test]
fn names_come_back_unchanged_from_the_trace() -> Outcome {
    alone(|folder| {
        let session = Profiler::new().output(folder).start()?;
        thread::Builder::new().name(AWKWARD.into()).spawn(|| drop(profile::range(AWKWARD)))?.join().unwrap();
        session.finish()?;
        let trace = Trace::read(folder)?;
        let [range] = trace.with(&[("cat", "range"), ("name", AWKWARD)])[..] else { panic!("no range") };
        let [thread] = trace.with(&[("ph", "M"), ("name", AWKWARD)])[..] else { panic!("no thread") };
        assert_eq!(range["tid"], thread["tid"]);
        Ok(())
    })
}

/// Whether `now` has each field of `sample`, with the same kind of value. Lists are judged by their first items.
fn has_fields_of(now: &Value, sample: &Value) -> bool {
    match (now, sample) {
        (Value::Object(now), Value::Object(sample)) => {
            sample.iter().all(|(name, value)| now.get(name).is_some_and(|own| has_fields_of(own, value)))
        }
        (Value::Array(now), Value::Array(sample)) => {
            sample.first().is_none_or(|value| now.first().is_some_and(|own| has_fields_of(own, value)))
        }
        _ => std::mem::discriminant(now) == std::mem::discriminant(sample),
    }
}

#[test]
fn the_summary_keeps_the_fields_of_its_version() -> Outcome {
    alone(|folder| {
        let _worker = Worker::on(Device::CPU).bind()?;
        let square = Tensor::normal([64, 64], 0.0, 1.0)?;
        profiled(Profiler::new().output(folder), || Ok(square.matmul(&square).map(drop)?))?;
        let now: Value = serde_json::from_slice(&std::fs::read(folder.join("trace.json"))?)?;
        let sample: Value = serde_json::from_str(include_str!("../../fixtures/profile-1.json"))?;
        assert_eq!(now["hotloop"]["version"], sample["version"]);
        assert!(has_fields_of(&now["hotloop"], &sample), "{}", now["hotloop"]);
        Ok(())
    })
}

#[test]
fn a_session_that_cannot_work_is_refused_at_its_start() -> Outcome {
    alone(|_| {
        assert_fails(Profiler::new().output("/dev/null/below").start(), &["profile", "/dev/null/below"]);
        assert_fails(Profiler::new().take(0).start(), &["at least one step"]);
        let first = Profiler::new().start()?;
        assert_fails(Profiler::new().start(), &["running already"]);
        drop(first);
        let profile = Profiler::new().skip(100).start()?.finish()?;
        assert!(profile.to_string().contains("after 0 of the 100 steps"), "{profile}");
        Ok(())
    })
}

#[test]
fn the_variable_profiles_a_program_that_does_not_know_of_it() -> Outcome {
    for (steps, taken) in [(30, 20), (7, 2)] {
        let (out, mut is_parent) = (tempfile::tempdir()?, false);
        let prepare = |child: &mut crate::support::child::Child| {
            child.command.env("HOTLOOP_PROFILE", out.path()).env("STEPS", steps.to_string());
            is_parent = true;
            Ok(())
        };
        in_child(prepare, |_| {
            let _worker = Worker::on(Device::CPU).bind()?;
            let (mut step, x) = (Step::new(|[x]| x.add(1.0)), Tensor::from_slice(&[0.0f32], [1])?);
            (0..std::env::var("STEPS")?.parse()?).try_for_each(|_: u32| Ok(step.run([&x]).map(drop)?))
        })?;
        if !is_parent {
            return Ok(());
        }
        assert_eq!(Trace::read(out.path())?.with(&[("cat", "replay")]).len(), taken);
    }
    Ok(())
}

#[test]
#[ignore = "needs a C compiler"]
fn stub_tool_gets_the_ranges_through_nvtx() -> Outcome {
    const TOOL: &str = r#"#include <stdio.h>
        #include <stdlib.h>
        static FILE *out;
        static int push(const char *name) { return fprintf(out, "%s(", name), fflush(out); }
        static int pop(void) { return fputs(")", out), fflush(out); }
        struct callbacks { size_t size; int (*table)(int, void ****, unsigned *); };
        int InitializeInjectionNvtx2(const struct callbacks *(*export)(unsigned)) {
            void ***table;
            unsigned size;
            out = fopen(getenv("RANGES"), "w");
            if (!export(1)->table(1, &table, &size) || size < 12) return 0;
            *table[9] = push, *table[11] = pop;
            return 1;
        }"#;
    let prepare = |child: &mut crate::support::child::Child| {
        let folder = child.folder();
        child
            .command
            .env("NVTX_INJECTION64_PATH", folder.join("tool.so"))
            .env("RANGES", folder.join("ranges"));
        child.library("tool.so", TOOL)
    };
    in_child(prepare, |folder| {
        let outer = profile::range("outer");
        drop(profile::range("inner"));
        drop(outer);
        assert_eq!(std::fs::read_to_string(folder.join("ranges"))?, "outer(inner())");
        Ok(())
    })
}
