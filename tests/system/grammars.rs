//! Grammars in the engine, with the real model's tokenizer: on its weights and on `sim`.

use std::{fs, path::PathBuf};

use hearth_context::{
    Conversation, Message, ModelFiles, OutputFormat, Part, Renderer, ReplyRules, Role, Token, Tool,
    ToolChoice, ToolFormat, ToolResult,
};
use hearth_engine::{Backend, Engine, Event, Finish, Loaded, Request, Sampling, Stage};
use hearth_kvstore::{Pool, PoolConfig, Scope};
use serde_json::json;

use crate::server::{MODEL, Site};

const MAX_TOKENS: usize = 200;

struct Model {
    renderer: Renderer,
    engine: Engine,
}

/// What an engine answered to one stage of a request.
#[derive(Default)]
struct Answer {
    tokens: Vec<Token>,
    finish: Option<Finish>,
    next_stage: Option<Stage>,
}

async fn cached_model() -> Option<PathBuf> {
    let (owner, name) = MODEL.split_once('/').unwrap();
    let repository = hf_hub::HFClient::new().unwrap().model(owner, name);
    let folder = repository.snapshot_download().local_files_only(true).send().await.ok()?;
    folder.join("model.safetensors").exists().then_some(folder)
}

impl Model {
    async fn load(site: &Site, backend: Backend, template: Option<&str>) -> Self {
        if cached_model().await.is_none() {
            // A server's first start downloads it.
            site.up(&[]).await;
        }
        let folder = cached_model().await.unwrap();
        let read = |name| fs::read_to_string(folder.join(name)).unwrap();
        let files = ModelFiles {
            tokenizer_json: read("tokenizer.json"),
            tokenizer_config_json: read("tokenizer_config.json"),
            chat_template_jinja: template.map(str::to_owned),
            config_json: read("config.json"),
            ..ModelFiles::default()
        };
        let loaded = Loaded::load(&folder, &backend).unwrap();
        let pool = Pool::open(PoolConfig::new(loaded.spec().block_bytes, 128 << 20)).unwrap();
        Self { renderer: Renderer::new(&files).unwrap(), engine: loaded.start(pool).unwrap() }
    }

    /// As a worker would make it, for a reply that began elsewhere with `generated`.
    fn request(&self, history: &Conversation, rules: &ReplyRules, generated: &[Token]) -> Request {
        let grammar = self.renderer.grammar(rules).unwrap();
        Request {
            prompt: [&self.renderer.render(history).unwrap().tokens, generated].concat(),
            scope: Scope::new("t"),
            sampling: Sampling::GREEDY,
            max_tokens: MAX_TOKENS - generated.len(),
            stop_tokens: self.renderer.stop_tokens().to_vec(),
            ids: [].into(),
            continuing: false,
            idle: false,
            splice: None,
            generated_tokens: generated.len(),
            grammar: grammar.map(|grammar| self.renderer.matcher(&grammar, generated).unwrap()),
        }
    }

    async fn run(&self, request: Request, stage: Stage) -> Answer {
        let (mut events, mut answer) =
            (self.engine.submit(request, stage).unwrap(), Answer::default());
        while let Some(event) = events.recv().await {
            match event {
                Event::Token(sampled) => answer.tokens.push(sampled.token),
                Event::Finished(finish) => answer.finish = Some(finish),
                Event::DeadEnd(cause) => panic!("{cause}"),
                Event::HandOff(lease) => {
                    let first_token = answer.tokens.first().copied();
                    answer.next_stage = Some(Stage::Decode { first_token, lease });
                }
                Event::Progress(_) | Event::Prompt(_) => {}
            }
        }
        answer
    }

    /// A reply that has ended by itself.
    async fn reply(&self, history: &Conversation, rules: &ReplyRules<'_>) -> Message {
        let mut answer = self.run(self.request(history, rules, &[]), Stage::Whole).await;
        let mut parser = self.renderer.parser(rules, Vec::new(), "call_".to_owned());
        answer.tokens.pop();
        answer.tokens.iter().for_each(|&token| drop(parser.push(token)));
        parser.finish();
        let parts = parser.take_parts();
        assert_eq!(answer.finish, Some(Finish::Stop), "{parts:?}");
        Message::reply(parts, answer.tokens)
    }

    async fn assert_same_handed_off_or_resumed(
        &self,
        history: &Conversation,
        rules: &ReplyRules<'_>,
    ) {
        let sampling = Sampling { temperature: 0.7, seed: 5, ..Sampling::GREEDY };
        let request = |generated| Request { sampling, ..self.request(history, rules, generated) };
        let whole = self.run(request(&[]), Stage::Whole).await.tokens;

        let first = self.run(request(&[]), Stage::Prefill).await;
        let rest = self.run(request(&[]), first.next_stage.unwrap()).await;
        assert_eq!([first.tokens, rest.tokens].concat(), whole);
        for cut in [3, whole.len() / 2, whole.len() - 1] {
            assert_eq!(self.run(request(&whole[..cut]), Stage::Whole).await.tokens, whole[cut..]);
        }
    }
}

fn weather() -> Conversation {
    let schema = json!({
        "type": "object",
        "properties": { "city": { "type": "string" }, "days": { "type": "integer" } },
        "required": ["city", "days"],
    });
    let tool = |name: &str, description: &str| Tool {
        name: name.to_owned(),
        description: description.to_owned(),
        schema: schema.clone(),
        strict: false,
    };
    Conversation {
        tools: vec![tool("get_weather", "The weather in a city"), tool("get_tides", "The tides")],
        messages: vec![Message::new(Role::User, "What is the weather in Paris for 3 days?")],
        ..Conversation::default()
    }
}

/// Checks that the reply is only valid calls, answers them, and returns the first one's name.
fn answer_calls(history: &mut Conversation, reply: Message) -> String {
    let (mut results, mut names) = (Vec::new(), Vec::new());
    for part in &reply.parts {
        let Part::Call(call) = part else { panic!("{part:?} is no call") };
        assert!(call.arguments["city"].is_string() && call.arguments["days"].is_i64(), "{call:?}");
        let (call_id, text) = (call.id.clone(), "Sunny, 21 degrees".to_owned());
        results.push(Part::Result(ToolResult { call_id, text, is_error: false }));
        names.push(call.name.clone());
    }
    history.messages.extend([reply, Message::with_parts(Role::Tool, results)]);
    names.remove(0)
}

#[tokio::test]
async fn the_small_model_completes_a_tool_loop_and_answers_in_json() {
    let site = Site::new().await;
    let (model, mut history) = (Model::load(&site, Backend::Cpu, None).await, weather());
    let tools = history.tools.clone();
    let rules =
        ReplyRules { tools: &tools, choice: &ToolChoice::Required, ..ReplyRules::default() };
    model.assert_same_handed_off_or_resumed(&history, &rules).await;
    let reply = model.reply(&history, &rules).await;
    answer_calls(&mut history, reply);

    let masked = ["get_weather".to_owned()];
    let reply = model.reply(&history, &ReplyRules { masked: &masked, ..rules }).await;
    assert_eq!(answer_calls(&mut history, reply), "get_tides");

    let output = OutputFormat::Schema(json!({
        "type": "object",
        "properties": { "sky": { "enum": ["sunny", "wet"] }, "degrees": { "type": "number" } },
        "required": ["sky", "degrees"],
    }));
    let rules = ReplyRules { choice: &ToolChoice::None, output: &output, ..rules };
    let answer = model.reply(&history, &rules).await.text().parse::<serde_json::Value>().unwrap();
    assert!(answer["sky"].is_string() && answer["degrees"].is_number(), "{answer}");
}

#[tokio::test]
async fn the_simulated_model_calls_tools_as_told_and_then_answers() {
    let site = Site::shared().await;
    let settings = "cost=0,reply=9,calls=2,tool=get_tides".parse().unwrap();
    let (model, mut history) = (Model::load(&site, Backend::Sim(settings), None).await, weather());
    let tools = history.tools.clone();
    let auto = ReplyRules { tools: &tools, ..ReplyRules::default() };
    for _ in 0..2 {
        model.assert_same_handed_off_or_resumed(&history, &auto).await;
        let reply = model.reply(&history, &auto).await;
        assert_eq!(answer_calls(&mut history, reply), "get_tides");
    }
    for rules in [auto, ReplyRules::default()] {
        model.assert_same_handed_off_or_resumed(&history, &rules).await;
        assert_eq!(model.reply(&history, &rules).await.text().split_whitespace().count(), 9);
    }

    let named = ToolChoice::Named("get_weather".to_owned());
    let reply =
        model.reply(&history, &ReplyRules { choice: &named, in_thinking: true, ..auto }).await;
    assert_eq!(answer_calls(&mut history, reply), "get_weather");
    let json = ReplyRules { output: &OutputFormat::Json, ..ReplyRules::default() };
    assert_eq!(model.reply(&history, &json).await.text(), "{}");
}

#[tokio::test]
async fn the_simulated_model_ends_a_forced_call_in_tags_or_bare() {
    let in_tags = "<tool_call><function={{ f.name }}><parameter=key>v</parameter></tool_call>";
    let bare = r#"<|end_header_id|>{"name": "{{ f.name }}", "parameters": {"key": "v"}}"#;
    let site = Site::shared().await;
    for (format, call) in [(ToolFormat::Qwen3Coder, in_tags), (ToolFormat::Llama3, bare)] {
        let template = [
            "{{ (tools or []) | tojson }}{% for m in messages %}<|im_start|>{{ m.content }}",
            "{% for c in m.tool_calls or [] %}{% set f = c.function %}",
            call,
            "{% endfor %}<|im_end|>{% endfor %}<|im_start|>",
        ];
        let sim = Backend::Sim("cost=0".parse().unwrap());
        let (model, mut history) =
            (Model::load(&site, sim, Some(&template.concat())).await, weather());
        assert_eq!(model.renderer.tool_format(), format);
        let tools = history.tools.clone();
        let rules =
            ReplyRules { tools: &tools, choice: &ToolChoice::Required, ..Default::default() };
        for _ in 0..3 {
            let reply = model.reply(&history, &rules).await;
            answer_calls(&mut history, reply);
        }
    }
}
