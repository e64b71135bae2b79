//! Compiles grammars against a model's vocabulary, and remembers the recent ones.
//!
//! Nothing is built until the first grammar, so a model that is never constrained pays nothing.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, OnceLock};
use std::thread;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory, panic_utils};
use parking_lot::Mutex;

use super::recent::Recent;
use crate::Token;
use crate::vocabulary::Vocabulary;

const MAX_GRAMMAR_BYTES: usize = 1 << 20;
/// Leaves room for a choice among the most tools that a request may have.
const MAX_ITEMS_IN_ROW: usize = 16_384;
/// Enough stack for the deepest schema that is let through. Only the pages that are used take
/// memory.
const STACK_BYTES: usize = 256 << 20;
const MAX_CAUSE_CHARACTERS: usize = 300;

pub(crate) struct Compiler {
    vocabulary: Arc<Vocabulary>,
    stop_tokens: Vec<Token>,
    factory: OnceLock<Result<ParserFactory, String>>,
    llama_call_token: OnceLock<Option<Token>>,
    /// The recent grammars' matchers. They never advance, since each reply gets a copy.
    compiled: Mutex<Recent<Arc<Mutex<Matcher>>>>,
    /// By the name of a shape, its grammar once its odd schemas were given up.
    settled: Mutex<Recent<Arc<str>>>,
}

impl Compiler {
    pub fn new(vocabulary: Arc<Vocabulary>, stop_tokens: Vec<Token>) -> Self {
        Self {
            vocabulary,
            stop_tokens,
            factory: OnceLock::new(),
            llama_call_token: OnceLock::new(),
            compiled: Mutex::default(),
            settled: Mutex::default(),
        }
    }

    /// A matcher at the start of `grammar`. It shares no state, so one reply can neither slow
    /// another nor use up its limits.
    pub fn compile(&self, grammar: &str) -> Result<Matcher, String> {
        Ok(self.cached(grammar)?.lock().deep_clone())
    }

    pub fn check(&self, grammar: &str) -> Result<(), String> {
        self.cached(grammar).map(drop)
    }

    /// Checks a grammar that no reply will use.
    pub fn try_out(&self, grammar: &str) -> Result<(), String> {
        self.build(grammar).map(drop)
    }

    pub fn settled(&self, name: &str) -> Option<Arc<str>> {
        self.settled.lock().get(name)
    }

    pub fn settle(&self, name: &str, settled: &Arc<str>) {
        self.settled.lock().insert(name, Arc::clone(settled), settled.len());
    }

    /// The control token that Llama 3 may put before a call.
    pub fn llama_call_token(&self) -> Option<Token> {
        let is_tag = |&token: &Token| self.vocabulary.spelling(token) == b"<|python_tag|>";
        *self.llama_call_token.get_or_init(|| self.vocabulary.tokens().find(is_tag))
    }

    fn cached(&self, grammar: &str) -> Result<Arc<Mutex<Matcher>>, String> {
        if let Some(matcher) = self.compiled.lock().get(grammar) {
            return Ok(matcher);
        }
        let matcher = Arc::new(Mutex::new(self.build(grammar)?));
        self.compiled.lock().insert(grammar, Arc::clone(&matcher), grammar.len());
        Ok(matcher)
    }

    fn build(&self, grammar: &str) -> Result<Matcher, String> {
        check_length(grammar)?;
        thread::scope(|scope| {
            let builder = thread::Builder::new().name("grammar".to_owned()).stack_size(STACK_BYTES);
            let building = builder.spawn_scoped(scope, || self.build_here(grammar));
            let built = building.map_err(|error| error.to_string())?.join();
            built.unwrap_or_else(|_| Err("the grammar's compiler failed".to_owned()))
        })
    }

    fn build_here(&self, grammar: &str) -> Result<Matcher, String> {
        let factory = self.factory.get_or_init(|| self.build_factory()).as_ref()?;
        let grammar = TopLevelGrammar::from_lark(grammar.to_owned());
        // llguidance panics on some schemas, for instance as it shortens one for a message.
        let parser = panic_utils::catch_unwind(AssertUnwindSafe(|| factory.create_parser(grammar)));
        let mut matcher = Matcher::new(parser);
        matcher.compute_mask().map_err(|error| cause(&error.to_string()))?;
        Ok(matcher)
    }

    fn build_factory(&self) -> Result<ParserFactory, String> {
        let word = |token| match self.vocabulary.text(token) {
            [] => [&[TokTrie::SPECIAL_TOKEN_MARKER], self.vocabulary.spelling(token)].concat(),
            text => text.to_vec(),
        };
        let words: Vec<Vec<u8>> = self.vocabulary.tokens().map(word).collect();
        let mut stop_tokens = self.stop_tokens.clone();
        stop_tokens.retain(|&token| (token as usize) < words.len());
        let first =
            stop_tokens.first().ok_or("the tokenizer has none of the model's stop tokens")?;
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, *first), &words);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&stop_tokens)));

        let mut factory = ParserFactory::new_simple(&tokens).map_err(|error| error.to_string())?;
        let limits = factory.quiet().limits_mut();
        limits.max_items_in_row = MAX_ITEMS_IN_ROW;
        // They would quote the reply, which stays out of logs.
        limits.verbose_errors = false;
        Ok(factory)
    }
}

pub fn check_length(grammar: &str) -> Result<(), String> {
    if grammar.len() > MAX_GRAMMAR_BYTES {
        return Err(format!("the grammar would be over {MAX_GRAMMAR_BYTES} bytes"));
    }
    Ok(())
}

/// llguidance's message, without its place in a grammar that the client has never seen.
fn cause(message: &str) -> String {
    // A regular expression's message has the pattern between its heading and its cause.
    let of_pattern = message.lines().find_map(|line| line.strip_prefix("error: "));
    let line = of_pattern.or(message.lines().next()).unwrap_or_default();
    let place = line.split_once("): ").filter(|(place, _)| place.starts_with("at "));
    let cause = place.map_or(line, |(_, cause)| cause);
    cause
        .trim_start_matches("failed to compile JSON schema: ")
        .chars()
        .take(MAX_CAUSE_CHARACTERS)
        .collect()
}
