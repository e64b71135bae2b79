//! Two real tokenizers, built here: byte-level BPE and SentencePiece with byte fallback. In both, the
//! first 256 ids are the bytes.

use hearth_context::{ModelFiles, Renderer, Token};
use serde_json::{Map, Value, json};

pub const START: Token = 256;
pub const END: Token = 257;

/// Ids from 258, in this order. The merges reach across the edge of a message.
pub const MERGES: [(&str, &str); 6] =
    [("\n", "\n"), ("a", "b"), (" ", "ab"), (" ", " "), ("\n\n", "\n"), ("ab", "ab")];

pub const VOCABULARY: Token = 258 + MERGES.len() as Token;

pub const VERBATIM: &str = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n\
    {% endfor %}<|start|>assistant{{ '\n' }}";

pub const TRIMMING: &str = "{% for m in messages %}<|start|>{{ m.role }}\n\n\
    {{ m.content | trim }}<|end|>{% endfor %}<|start|>assistant{{ '\n\n' }}";

pub const FORGETS_THOUGHTS: &str = "{% for m in messages %}<|start|>{{ m.role }}\n\
    {{ m.content.split('</think>')[-1] }}<|end|>\n{% endfor %}<|start|>assistant{{ '\n' }}";

#[derive(Clone, Copy, Debug)]
pub enum Family {
    ByteLevel,
    SentencePiece,
}

pub fn renderer(family: Family, template: &str) -> Renderer {
    Renderer::new(&files(family, template)).expect("a valid model")
}

pub fn files(family: Family, template: &str) -> ModelFiles {
    ModelFiles {
        tokenizer_json: tokenizer(family).to_string(),
        tokenizer_config_json: json!({ "chat_template": template, "eos_token": "<|end|>" })
            .to_string(),
        config_json: "{}".into(),
        ..ModelFiles::default()
    }
}

fn tokenizer(family: Family) -> Value {
    let spell = |text: &str| match family {
        Family::ByteLevel => text.bytes().map(byte_level_letter).collect(),
        Family::SentencePiece => text.replace(' ', "▁"),
    };
    let byte = |byte: u8| match family {
        Family::ByteLevel => byte_level_letter(byte).to_string(),
        Family::SentencePiece => format!("<0x{byte:02X}>"),
    };
    let mut pieces: Vec<String> = (0..=u8::MAX).map(byte).collect();
    pieces.extend(["<|start|>".into(), "<|end|>".into()]);
    pieces.extend(MERGES.map(|(left, right)| spell(left) + &spell(right)));
    let pre_tokenizer = match family {
        Family::ByteLevel => json!({
            "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true,
        }),
        Family::SentencePiece => {
            pieces.extend(["a", "b", "\n", " "].map(spell));
            json!({
                "type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false,
            })
        }
    };
    let vocab: Map<String, Value> = pieces.into_iter().zip((0..).map(Value::from)).collect();
    let control = |id: Token, content: &str| {
        json!({
            "id": id, "content": content, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    };
    json!({
        "version": "1.0",
        "added_tokens": [control(START, "<|start|>"), control(END, "<|end|>")],
        "pre_tokenizer": pre_tokenizer,
        "model": {
            "type": "BPE",
            "byte_fallback": matches!(family, Family::SentencePiece),
            "vocab": vocab,
            "merges": MERGES.map(|(left, right)| [spell(left), spell(right)]),
        },
    })
}

fn byte_level_letter(byte: u8) -> char {
    let code = match u32::from(byte) {
        code @ 0..=0x20 => 0x100 + code,
        code @ 0x7F..=0xA0 => 0x121 + (code - 0x7F),
        0xAD => 0x143,
        code => code,
    };
    char::from_u32(code).expect("below the surrogates")
}
