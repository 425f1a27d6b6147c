//! The CPU backend as a guest in a process: its threads, its memory and the caller's float mode.

use std::alloc::{GlobalAlloc, Layout, System};
use std::hash::{DefaultHasher, Hasher};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{env, fs};

use mxcast::{
    Activation, DType, Dequantize, Format, Linear, NormKind, Quantize, Quantized, Recipe, Stream,
    Tensor, bf16,
};
use mxcast_conformance::{
    Case, Cast, Factors, Normalizer, Outcome, Placement, Product, Residual, Source, Target,
    same_bytes,
};
use mxcast_core::Float::{BF16, F32};
use mxcast_cpu::Isa;

/// Counts the bytes that any thread asks for.
struct Counting;

static ALLOCATED: AtomicUsize = AtomicUsize::new(0);

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.fetch_add(layout.size(), Relaxed);
        // SAFETY: passed on from the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: passed on from the caller.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Runs one of the ignored tests by itself, and returns all that it prints.
fn alone(test: &str, threads: &str) -> String {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--ignored", "--exact", "--nocapture", test]).env("MXCAST_NUM_THREADS", threads);
    let output = command.output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
    text
}

/// The threads that mxcast has started.
fn helpers() -> usize {
    let names =
        fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path().join("comm"));
    names.filter(|name| fs::read_to_string(name).unwrap().starts_with("mxcast-")).count()
}

fn both_directions(format: Format) -> Recipe {
    let mut recipe = Recipe::new(format);
    (recipe.columnwise, recipe.swizzle) = (true, true);
    recipe
}

fn assert_same(case: &Case, expected: &Outcome, found: &Outcome) {
    for name in case.buffers.iter().map(|buffer| buffer.name) {
        same_bytes(name, &expected[name].bytes, &found[name].bytes).unwrap();
    }
}

#[test]
#[ignore = "another test runs it"]
fn large_casts() {
    let source = Source::new(400, 6700, BF16);
    for recipe in [Format::Mxfp8.into(), both_directions(Format::Nvfp4)] {
        let case = Case::from(Cast::new(source.clone(), recipe));
        let [expected, found] =
            [Target::Reference, Target::Cpu(Isa::current())].map(|on| case.observe(on).unwrap());
        assert_same(&case, &expected, &found);
    }
    println!("{} helpers", helpers());
}

#[test]
fn the_variable_sets_the_threads_and_not_the_bytes() {
    assert!(alone("large_casts", "1").contains("0 helpers"));
    assert!(alone("large_casts", "5").contains("4 helpers"));
    assert!(alone("large_casts", "many").contains("MXCAST_NUM_THREADS is \"many\": it must be"));
}

#[test]
#[ignore = "another test runs it"]
fn print_large_products() {
    let experts = Product::new(Format::Mxfp8, F32, [43, 200, 1000]);
    let products = [
        Product::new(Format::Nvfp4, F32, [3, 2000, 2048]),
        Product::new(Format::Nvfp4, F32, [300, 200, 512]),
        experts.with_experts(&[2, 0, 40, 1], DType::I64),
    ];
    let mut hasher = DefaultHasher::new();
    for product in products {
        let outcome = Case::from(product).observe(Target::Cpu(Isa::current())).unwrap();
        hasher.write(&outcome["out"].bytes);
    }
    println!("hash <{:x}>, {} helpers", hasher.finish(), helpers());
}

/// Checks that `test` prints the same hash with one thread as with five.
fn assert_same_hash(test: &str) {
    let [one, five] = ["1", "5"].map(|threads| alone(test, threads));
    assert!(one.contains("0 helpers") && five.contains("4 helpers"));
    let [one, five] = [&one, &five].map(|text| text.split(['<', '>']).nth(1).unwrap());
    assert_eq!(one, five);
}

#[test]
fn the_threads_change_no_bit_of_a_product() {
    assert_same_hash("print_large_products");
}

#[test]
#[ignore = "another test runs it"]
fn print_sums_along_rows() {
    let residual = Residual::InPlace(Placement::Aligned);
    let norm = Some(Normalizer { residual, ..Normalizer::new(NormKind::Layer, BF16) });
    let factors = Some(Factors { dtype: F32, gradient: Some(F32) });
    let (activation, backward) = (Some(Activation::Swiglu), true);
    let sources = [
        Source { norm, ..Source::new(250, 4400, BF16) },
        Source { norm, ..Source::new(17, 66_000, BF16) },
        Source { activation, backward, factors, ..Source::new(250, 4416, BF16) },
    ];
    let hash = |case: &Case, isa| {
        let (outcome, mut hasher) = (case.observe(Target::Cpu(isa)).unwrap(), DefaultHasher::new());
        case.buffers.iter().for_each(|buffer| hasher.write(&outcome[buffer.name].bytes));
        hasher.finish()
    };
    let hashes = sources.map(|source| {
        let case = Case::from(Cast::new(source, Format::Mxfp8));
        let all: Vec<_> = Isa::available().map(|isa| hash(&case, isa)).collect();
        assert!(all.iter().all(|&found| found == all[0]), "{all:x?}");
        all[0]
    });
    println!("hash <{hashes:x?}>, {} helpers", helpers());
}

#[test]
fn neither_threads_nor_instruction_sets_change_a_sum_along_rows() {
    assert_same_hash("print_sums_along_rows");
}

#[test]
#[ignore = "another test runs it"]
fn count_allocations_of_products() {
    let w = Quantized::zeros(&[8192, 2048], Format::Nvfp4).unwrap();
    for tokens in [1, 16] {
        let (x, mut y) = (vec![bf16::ONE; tokens * 2048], vec![bf16::ONE; tokens * 8192]);
        let shapes = [[tokens, 2048], [tokens, 8192]];
        let (x, y) = (Tensor::new(&x, &shapes[0]), Tensor::new_mut(&mut y, &shapes[1]));
        let before = ALLOCATED.load(Relaxed);
        mxcast::run(&Linear::new(x.unwrap(), &w, y.unwrap()), Stream::DEFAULT).unwrap();
        // Each thread has the tokens and a slab of weights. All scales together would be a megabyte.
        let allocated = ALLOCATED.load(Relaxed) - before;
        assert!(allocated < 512 << 10, "{allocated} bytes");
    }
}

#[test]
fn a_product_needs_no_memory_that_grows_with_its_weight() {
    alone("count_allocations_of_products", "2");
}

#[test]
#[ignore = "another test runs it"]
fn count_allocations() {
    let shape = [4096, 4096];
    let mut values = vec![bf16::ONE; shape[0] * shape[1]];
    for recipe in [Format::Mxfp8.into(), both_directions(Format::Nvfp4)] {
        let mut q = Quantized::zeros(&shape, recipe).unwrap();
        let x = Tensor::new_mut(&mut values, &shape).unwrap();
        let before = ALLOCATED.load(Relaxed);
        mxcast::run(&Quantize::new(x, recipe, q.buffers_mut()), Stream::DEFAULT).unwrap();
        mxcast::run(&Dequantize::new(q.buffers_mut(), recipe, x), Stream::DEFAULT).unwrap();
        // The pool and a tile for each thread, and not one byte for each block.
        let allocated = ALLOCATED.load(Relaxed) - before;
        assert!(allocated < 256 << 10, "{allocated} bytes");
    }
}

#[test]
fn a_cast_needs_no_memory_that_grows_with_it() {
    alone("count_allocations", "2");
}

#[test]
fn every_instruction_set_gives_the_same_bits_where_a_tolerance_would_let_them_differ() {
    for activation in [Activation::Gelu, Activation::Swiglu] {
        let source = Source::new(200, 320, BF16);
        let source = Source { activation: Some(activation), backward: true, dbias: true, ..source };
        let case = Case::from(Cast::new(source, both_directions(Format::Mxfp8)));
        let all: Vec<_> =
            Isa::available().map(|isa| case.observe(Target::Cpu(isa)).unwrap()).collect();
        all.iter().for_each(|found| assert_same(&case, &all[0], found));
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn the_callers_float_mode_changes_nothing_and_is_kept() {
    use mxcast_conformance::fill::EXTREME;

    /// Flush to zero, read subnormals as zero, and round toward zero.
    const HOSTILE: u32 = 0xFFC0;

    fn exchange(new: u32) -> u32 {
        let mut old = 0;
        // SAFETY: both modes are valid, and only the call under test does arithmetic in between.
        unsafe { std::arch::asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &mut old, in(reg) &new) };
        old
    }

    // Enough for two threads.
    let source = Source { fill: EXTREME, ..Source::new(1024, 1024, BF16) };
    for recipe in [Format::Mxfp8.into(), both_directions(Format::Nvfp4)] {
        let cast = Cast::new(source.clone(), recipe);
        let usual = Case::from(cast.clone());
        let hostile = Case::new("", usual.buffers.clone(), move |views, target| {
            let request = cast.request(views);
            let before = exchange(HOSTILE);
            let result = target.run(&request);
            assert_eq!(exchange(before) & HOSTILE, HOSTILE);
            result
        });
        let expected = usual.observe(Target::Reference).unwrap();
        for isa in Isa::available() {
            assert_same(&usual, &expected, &hostile.observe(Target::Cpu(isa)).unwrap());
        }
    }
}
