//! Folders of images: training, fine-tuning, resuming and predicting.

use std::fs;
use std::path::Path;

use hotloop::models::ResNet;
use hotloop::{Params, Precision, Weights};
use image::RgbImage;
use serde_json::Value;
use tempfile::{TempDir, tempdir};

use super::predict::predict;
use super::{assert_one_error, hotloop, json};

/// Writes `count` striped images of each of two colours below `folder`, in three formats and many sizes.
fn write_classes(folder: &Path, count: u32) {
    for (class, colour) in [("=plum", [150, 40, 160]), ("lime", [90, 200, 40])] {
        fs::create_dir_all(folder.join(class)).unwrap();
        for index in 0..count {
            let pixel = |x: u32, y: u32| colour.map(|own: u8| own - ((x * index + y) % 40) as u8).into();
            let name = format!("{class}/{index:02}.{}", ["JPG", "png", "webp"][index as usize % 3]);
            RgbImage::from_fn(12 + index, 30 - index, pixel).save(folder.join(name)).unwrap();
        }
    }
}

/// A folder with `photos`, and the arguments that train on those.
fn photos(device: &str) -> (TempDir, String) {
    let folder = tempdir().unwrap();
    write_classes(&folder.path().join("photos"), 10);
    let train = format!("train --device {device} --data {}/photos", folder.path().display());
    (folder, train)
}

fn learns_and_predicts(device: &str) {
    let (folder, train) = photos(device);
    let folder = folder.path();
    for litter in
        ["photos/.DS_Store", "photos/lime/._00.JPG", "photos/lime/Thumbs.db", "photos/lime/notes.txt"]
    {
        fs::write(folder.join(litter), "text").unwrap();
    }
    let output = hotloop(&format!(
        "{train} --image-size 33 --batch 9 --steps 30 --json --out {}/run",
        folder.display()
    ));
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(
        log.contains("18 images of 2 classes, and 2 held out")
            && log.contains("notes.txt")
            && !log.contains("Thumbs"),
        "{log}"
    );
    let result: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((&result["model"], &result["accuracy"]), (&"resnet18".into(), &1.0.into()));

    write_classes(&folder.join("new"), 17);
    let lines = predict(folder, &format!("--device {device} --data new"));
    assert_eq!((&*lines[0], lines.len()), ("file,prediction,probability_=plum,probability_lime", 35));
    assert!(
        lines[1].starts_with("new/=plum/00.JPG,'=plum,") && lines[34].starts_with("new/lime/16.png,lime,"),
        "{lines:?}"
    );
    let one = predict(folder, &format!("--device {device} --data new/lime/02.webp --json"));
    assert!(
        one.len() == 1 && one[0].starts_with(r#"{"file":"new/lime/02.webp","prediction":"lime""#),
        "{one:?}"
    );
}

#[test]
fn a_resnet_learns_a_folder_and_predicts_on_the_cpu() {
    learns_and_predicts("cpu");
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_resnet_learns_a_folder_and_predicts_on_cuda() {
    learns_and_predicts("cuda");
}

fn fine_tunes_and_resumes(device: &str) {
    let (folder, train) = photos(device);
    let (published, out) = (folder.path().join("published"), folder.path().join("run"));
    let params = Params::new(Precision::F32);
    ResNet::resnet18(params.clone(), 7).and_then(|_| params.save(&published)).unwrap();
    let tune = format!("{train} --image-size 33 --init {}", published.display());
    assert_one_error(&hotloop(&format!("{tune} --model resnet50")), "try --model resnet18");

    let saving = format!("{tune} --steps 3 --lr 1e-5 --save-every 2 --resume --out {}", out.display());
    let (first, bytes) = (json(&saving), fs::read(out.join("model.safetensors")).unwrap());
    let [before, after] = [&published, &out].map(|path| Weights::read(path).unwrap());
    let change = after.get("conv1.weight").unwrap().sub(before.get("conv1.weight").unwrap());
    let change = change.and_then(|change| change.abs()?.max()?.item::<f32>()).unwrap();
    assert!(change > 0.0 && change < 1e-4 && after.get("fc.weight").unwrap().shape() == [2, 512], "{change}");

    fs::remove_file(out.join("checkpoints/step-000000003.safetensors")).unwrap();
    assert_eq!(json(&saving)["loss"], first["loss"]);
    assert!(fs::read(out.join("model.safetensors")).unwrap() == bytes);
    assert_eq!(json(&format!("{train} --steps 0 --init {}", out.display()))["loss"], first["loss"]);
    assert_ne!(json(&format!("{tune} --steps 3 --lr 1e-5 --no-augment"))["loss"], first["loss"]);
}

#[test]
fn published_weights_get_a_new_head_and_crops_repeat_after_a_resume_on_the_cpu() {
    fine_tunes_and_resumes("cpu");
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn published_weights_get_a_new_head_and_crops_repeat_after_a_resume_on_cuda() {
    fine_tunes_and_resumes("cuda:0");
}

#[test]
fn parts_and_classes_are_found_by_their_folders_names() {
    let folder = tempdir().unwrap();
    let (photos, out) = (folder.path().join("photos"), folder.path().join("run"));
    write_classes(&photos.join("Train"), 6);
    write_classes(&photos.join("val"), 2);
    fs::remove_dir_all(photos.join("val/=plum")).unwrap();
    let train = format!("train --model cnn --data {}", photos.display());
    assert_eq!(
        json(&format!("{train} --device cpu,cpu,cpu --steps 30 --out {}", out.display()))["accuracy"],
        1.0
    );
    fs::rename(photos.join("Train/lime"), photos.join("Train/lemon")).unwrap();
    assert_one_error(
        &hotloop(&format!("{train} --device cpu --init {}", out.display())),
        r#"lemon: "lemon" is not a class"#,
    );
}

#[test]
fn no_worker_gets_a_single_small_image() {
    let (_folder, train) = photos("cpu");
    let train = format!("{train} --image-size 32 --steps 3");
    // Of 18 images, batches of 8 would leave one for each worker.
    assert_eq!(json(&train.replace("--device cpu", "--device cpu,cpu"))["epoch_steps"], 2);
    assert_one_error(&hotloop(&format!("{train} --batch 17")), "choose another --batch");
}

#[test]
fn a_broken_file_or_a_folder_with_no_classes_is_named() {
    let (folder, train) = photos("cpu");
    let (train, lime) = (format!("{train} --model mlp --epochs 1"), folder.path().join("photos/lime"));
    let jpeg = fs::read(lime.join("00.JPG")).unwrap();
    for (bytes, problem) in [
        (&[][..], "bad.jpg: the file is empty"),
        (b"<html>404</html>", "bad.jpg: this is not a PNG, JPEG or WebP image"),
        (b"GIF89a", "bad.jpg: this is in GIF format"),
        (&jpeg[..jpeg.len() - 20], "bad.jpg: the image is cut"),
        (&jpeg[..30], "bad.jpg: the image is damaged or cut"),
    ] {
        fs::write(lime.join("bad.jpg"), bytes).unwrap();
        let output = hotloop(&train);
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && log.contains(problem), "{log}");
    }
    let flat = format!("train --device cpu --data {}", lime.display());
    assert_one_error(&hotloop(&flat), "expected a subfolder of PNG, JPEG or WebP images for each class");
    fs::remove_dir_all(lime).unwrap();
    assert_one_error(&hotloop(&train), r#"the only class is "=plum""#);
    for usage in
        [format!("{train} --label kind"), "train --image-size 64".into(), "train --model resnet18".into()]
    {
        assert_eq!(hotloop(&usage).status.code(), Some(2), "{usage}");
    }
}
