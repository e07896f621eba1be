//! A language model's data, under a chat template that shows tools and their calls.

#![no_main]

use std::fs;
use std::sync::LazyLock;

use hotloop::data::Source;
use hotloop_fuzz::targets::Target;
use hotloop_fuzz::tiny_model;
use hotloop_lm::{Documents, Folder, IGNORED, Tokenizer};

const TEMPLATE: &str = "{{ tools | tojson if tools }}{% for own in messages %}<|im_start|>{{ own.role }} {{ own.content | trim }}\
    {{ own.tool_calls | tojson if own.tool_calls }}<|im_end|>{% endfor %}{{ '<|im_start|>assistant ' if add_generation_prompt }}";
const SEEDS: [&str; 4] = [
    "Plain text, é\r\n",
    "{\"text\": \"a b\"}\n{\"prompt\": \"1+1=\", \"completion\": \"2\"}",
    r#"{"messages": [{"role": "user", "content": [{"text": "a"}]}, {"role": "assistant", "content": " é", "weight": 1}]}"#,
    r#"{"tools": "[{\"a\": 1.5}]", "messages": [{"role": "assistant", "content": null, "tool_calls": [{"b": []}]}]}"#,
];

static TOKENIZER: LazyLock<Tokenizer> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        fs::copy(tiny_model("model").join(name), folder.path().join(name)).unwrap();
    }
    fs::write(folder.path().join("chat_template.jinja"), TEMPLATE).unwrap();
    Tokenizer::read(&Folder::find(folder.path()).unwrap()).unwrap()
});

const RECORDS: Target = Target {
    seeds: |_| SEEDS.map(Vec::from).into(),
    read: |folder, input| {
        fs::write(folder.join("a"), input).unwrap();
        let Ok(documents) = Documents::read(folder.join("a"), &TOKENIZER) else { return false };
        // Splitting documents loses no label.
        let [whole, split] = [documents.longest(), 7].map(|context| {
            let rows = documents.pack(context).unwrap();
            let [_, labels, _] = rows.batch(&Vec::from_iter(0..rows.count())).unwrap();
            labels.to_vec::<i64>().unwrap().into_iter().filter(|&label| label != IGNORED).count()
        });
        assert!(whole > 0 && whole == split, "{whole} labels became {split}");
        true
    },
};

hotloop_fuzz::fuzz!(RECORDS);
