//! `report.html`, as a browser draws it.

use std::path::Path;
use std::process::Command;

use hotloop::profile::{self, Profiler};
use hotloop::{Device, Execution, Step, Tensor, Worker};

use super::{AWKWARD, alone, profiled, trainer};
use crate::support::Outcome;

/// The page's `main` element once its script has run.
pub fn drawn(folder: &Path) -> Outcome<String> {
    let output = Command::new("chromium")
        .args(["--headless", "--no-sandbox", "--disable-gpu", "--window-size=1300,900", "--dump-dom"])
        .args(["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"])
        .arg(format!("--user-data-dir={}", folder.join("browser").display()))
        .arg(folder.join("report.html"))
        .output()?;
    let page = String::from_utf8(output.stdout)?;
    assert!(page.contains("<body data-drawn=\"all\">"), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(between(&page, "<main>", "</main>").to_owned())
}

fn between<'a>(text: &'a str, start: &str, end: &str) -> &'a str {
    let found = text.split_once(start).and_then(|(_, rest)| rest.split_once(end));
    found.unwrap_or_else(|| panic!("no {start} in {text}")).0
}

pub fn section<'a>(page: &'a str, name: &str) -> &'a str {
    between(page, &format!("<section class=\"{name}\">"), "</section>")
}

/// The number in `attribute` of each element that begins with `start`.
fn numbers(text: &str, start: &str, attribute: &str) -> Vec<f64> {
    let value = |element| between(element, &format!(" {attribute}=\""), "\"").parse().unwrap();
    text.split(start).skip(1).map(value).collect()
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_draws_the_report_and_keeps_names_as_text() -> Outcome {
    alone(|folder| {
        let _worker = Worker::on(Device::CPU).bind()?;
        let (mut step, batch) = trainer(AWKWARD)?;
        let (_, device) = profiled(Profiler::new().skip(1).take(1).output(folder), || {
            for _ in 0..2 {
                drop(profile::range(AWKWARD));
                step.run(batch.each_ref())?;
            }
            Ok(())
        })?;
        let page = drawn(folder)?;
        assert!(
            ["NaN", "Infinity", "undefined", "<img", "<script"].iter().all(|bad| !page.contains(bad)),
            "{page}"
        );
        let as_text = AWKWARD.replace('<', "&lt;").replace('>', "&gt;");
        assert!(section(&page, "operations").contains(&format!(">blocks.*.{as_text}</td>")));
        assert_eq!(section(&page, "operations").matches("<tr>").count(), 1 + device.operations.len());
        assert_eq!(section(&page, "idle").matches("<tr>").count(), 1 + device.idle.len());

        let timeline = section(&page, "timeline");
        assert_eq!(timeline.matches("class=\"track\"").count(), 3);
        for kind in ["step", "range", "replay", "work"] {
            let places = numbers(timeline, &format!("<rect class=\"{kind}\""), "x");
            assert!(
                !places.is_empty()
                    && places.is_sorted()
                    && places.iter().all(|x| (130.0..1300.0).contains(x))
            );
        }

        // Each phase's bars are as long as its share of the time.
        let bars = |phase: &str| {
            let own = section(&page, "layers").split_inclusive("</rect>").filter(|bar| bar.contains(phase));
            numbers(&String::from_iter(own), "<rect", "width").iter().sum::<f64>()
        };
        for phase in ["forward", "backward", "optimizer"] {
            let time: f64 =
                device.operations.iter().filter(|row| row.phase == phase).map(|row| row.time_ms).sum();
            assert!(
                (bars(&format!("--{phase}")) / bars("<rect") - time / device.busy_ms).abs() < 1e-6,
                "{phase}"
            );
        }

        let roofline = section(&page, "roofline");
        let dots = device.operations.iter().filter(|row| row.floor_ms.is_some() && row.flops > 0.0).count();
        assert!(roofline.contains("class=\"roof\"") && numbers(roofline, "<circle", "cy").len() == dots);
        let levels = numbers(section(&page, "memory"), "<rect", "height");
        assert!(levels.len() > 5 && levels.iter().any(|&level| level != levels[2]));
        assert!(
            section(&page, "peak").contains("f32[64,64]") || section(&page, "peak").contains("f32[1,64,64]")
        );
        Ok(())
    })
}

#[test]
fn the_largest_tensor_at_the_peak_is_named() -> Outcome {
    alone(|folder| {
        let _worker = Worker::on(Device::CPU).bind()?;
        let column = Tensor::normal([200, 1], 0.0, 1.0)?;
        for execution in [Execution::Replay, Execution::Eager] {
            let mut step = Step::new(|[x]| x.matmul(&x.t()?)?.matmul(x)).execution(execution);
            profiled(Profiler::new().output(folder), || Ok(step.run([&column]).map(drop)?))?;
            let page = std::fs::read_to_string(folder.join("report.html"))?;
            let data: serde_json::Value =
                serde_json::from_str(between(&page, "application/json\">", "</script>"))?;
            let largest = &data["devices"][0]["memory"]["at_peak"][0];
            assert_eq!(largest[2], 200 * 200 * 4);
            assert_eq!(
                data["operations"][largest[0].as_u64().ok_or("no maker")? as usize]["operation"],
                "matmul"
            );
        }
        Ok(())
    })
}
