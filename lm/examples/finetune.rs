//! Tunes a LoRA adapter on the chats in `chats.jsonl`, saves it in `tuned` as `peft` would, and samples from it.

use hotloop::data::Loader;
use hotloop::{AdamW, Device, Params, Precision, Run, Worker};
use hotloop_lm::{Documents, Folder, LoraConfig, Message, Model, Sampler, Sampling, Tokenizer, Trainer};

fn main() -> hotloop::Result<()> {
    let _worker = Worker::on(Device::best()).seed(1).bind()?;
    let folder = Folder::find("HuggingFaceTB/SmolLM2-135M-Instruct")?;
    let (tokenizer, params) =
        (Tokenizer::read(&folder)?, Params::new(Precision::best_for(Worker::device())?));
    let model = Model::open(&folder).lora(LoraConfig::new(16)).build(&params)?;
    let loader = Loader::from_source(Documents::read("chats.jsonl", &tokenizer)?.pack(512)?, 1)?;
    let adamw = AdamW::new(&params).lr(3e-4).clip_norm(1.0);

    let (mut trainer, saved) = (Trainer::new(&model, &adamw), model.clone());
    let run = Run::of(&params, &adamw).data(loader).steps(100).out("tuned").resume(true);
    let mut run = run.export(move |out| saved.save(out)).start()?;
    while run.next_step()? {
        let loss = trainer.update(run.fields()?)?;
        run.log("loss", &loss)?;
    }
    run.finish()?;

    let prompt = tokenizer.encode_chat(&[Message::new("user", "Hello")], true)?;
    let answers = Sampler::new(&model, Sampling::of(&folder)?)?.generate(&[prompt])?;
    println!("{}", tokenizer.decode(&answers[0].tokens)?);
    Ok(())
}
