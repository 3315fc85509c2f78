// Holds the project's declarations of TensorRT's binary interface against NVIDIA's headers.
// tests/library/test_abi.py compiles this with -fno-access-control and runs it.

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <type_traits>

#include "NvInferRuntime.h"

#define nvinfer1 ours
#include "tensorrt/abi_v2.h"
#include "tensorrt/abi_v3.h"
#undef nvinfer1

namespace theirs = nvinfer1;
using Int = std::remove_extent_t<decltype(theirs::Dims::d)>;

namespace {

int checks = 0, failures = 0;

void expect(const char* what, long our_value, long their_value) {
  ++checks;
  if (our_value == their_value) return;
  ++failures;
  std::printf("%s: ours is %ld, NVIDIA's is %ld\n", what, our_value, their_value);
}

// In the Itanium ABI a pointer to a virtual function holds its offset in the vtable, plus 1 on x86.
template <typename Method>
long slot(Method method) {
  long offset;
  std::memcpy(&offset, &method, sizeof(offset));
  return offset / sizeof(void*);
}

// What a call depends on: each argument's and the result's size, and whether it is an address.
template <typename T>
constexpr long passing() {
  if constexpr (std::is_void_v<T>) {
    return 0;
  } else if constexpr (std::is_reference_v<T> || std::is_pointer_v<T>) {
    return 1;
  } else {
    return 2 + sizeof(T);
  }
}

template <typename Result, typename... Arguments>
long digest() {
  unsigned long total = passing<Result>();
  ((total = total * 131 + passing<Arguments>()), ...);
  return static_cast<long>(total);
}
template <typename Class, typename Result, typename... Arguments>
long signature(Result (Class::*)(Arguments...)) {
  return digest<Result, Arguments...>();
}
template <typename Class, typename Result, typename... Arguments>
long signature(Result (Class::*)(Arguments...) const) {
  return digest<Result, Arguments...>();
}

}  // namespace

#define VALUE(name) expect(#name, static_cast<long>(ours::name), static_cast<long>(theirs::name))
#define SIZE(Ours, Theirs) expect("sizeof " #Theirs, sizeof(ours::Ours), sizeof(theirs::Theirs))
#define FIELD(Ours, Theirs, name)                                                         \
  expect(#Theirs "::" #name, offsetof(ours::Ours, name), offsetof(theirs::Theirs, name)); \
  expect("sizeof " #Theirs "::" #name, sizeof(ours::Ours::name), sizeof(theirs::Theirs::name))
#define SLOT(Ours, Theirs) expect(#Theirs, slot(&ours::Ours), slot(&theirs::Theirs))
#define CALL(Ours, Theirs) \
  SLOT(Ours, Theirs);      \
  expect("signature of " #Theirs, signature(&ours::Ours), signature(&theirs::Theirs))
#define METHOD(name) CALL(name, name)

static void check_values() {
  VALUE(DataType::kFLOAT);
  VALUE(DataType::kHALF);
  VALUE(DataType::kINT32);
  VALUE(TensorFormat::kLINEAR);
  VALUE(TensorFormat::kHWC8);
  VALUE(TensorFormat::kDHWC8);
  VALUE(TensorFormat::kHWC);
  VALUE(TensorFormat::kDHWC);
  VALUE(DimensionOperation::kSUM);
  VALUE(DimensionOperation::kPROD);
  VALUE(DimensionOperation::kMAX);
  VALUE(DimensionOperation::kMIN);
  VALUE(DimensionOperation::kSUB);
  VALUE(DimensionOperation::kFLOOR_DIV);
  VALUE(DimensionOperation::kCEIL_DIV);
  VALUE(PluginFieldType::kFLOAT32);
  VALUE(PluginFieldType::kFLOAT64);
  VALUE(PluginFieldType::kINT32);
  VALUE(PluginFieldType::kCHAR);
  VALUE(PluginFieldType::kUNKNOWN);
  expect("kERROR", ours::kErrorSeverity, static_cast<long>(theirs::ILogger::Severity::kERROR));
}

static void check_layouts() {
  SIZE(PluginField, PluginField);
  FIELD(PluginField, PluginField, name);
  FIELD(PluginField, PluginField, data);
  FIELD(PluginField, PluginField, type);
  FIELD(PluginField, PluginField, length);
  SIZE(PluginFieldCollection, PluginFieldCollection);
  FIELD(PluginFieldCollection, PluginFieldCollection, nbFields);
  FIELD(PluginFieldCollection, PluginFieldCollection, fields);
  SIZE(Dims<Int>, Dims);
  FIELD(Dims<Int>, Dims, nbDims);
  FIELD(Dims<Int>, Dims, d);
  SIZE(PluginTensorDesc<Int>, PluginTensorDesc);
  FIELD(PluginTensorDesc<Int>, PluginTensorDesc, dims);
  FIELD(PluginTensorDesc<Int>, PluginTensorDesc, type);
  FIELD(PluginTensorDesc<Int>, PluginTensorDesc, format);
  SIZE(DynamicPluginTensorDesc<Int>, DynamicPluginTensorDesc);
  FIELD(DynamicPluginTensorDesc<Int>, DynamicPluginTensorDesc, desc);
  FIELD(DynamicPluginTensorDesc<Int>, DynamicPluginTensorDesc, min);
  FIELD(DynamicPluginTensorDesc<Int>, DynamicPluginTensorDesc, max);
  SIZE(DimsExprs<Int>, DimsExprs);
  FIELD(DimsExprs<Int>, DimsExprs, nbDims);
  FIELD(DimsExprs<Int>, DimsExprs, d);
  FIELD(IDimensionExpr<Int>, IDimensionExpr, mImpl);
  FIELD(IExprBuilder<Int>, IExprBuilder, mImpl);
  CALL(VDimensionExpr<Int>::isConstant, apiv::VDimensionExpr::isConstant);
  CALL(VDimensionExpr<Int>::getConstantValue, apiv::VDimensionExpr::getConstantValue);
  CALL(VExprBuilder<Int>::constant, apiv::VExprBuilder::constant);
  CALL(VExprBuilder<Int>::operation, apiv::VExprBuilder::operation);
}

template <typename Creator, typename List>
static void check_host(const ours::HostSlots& slots, List list) {
  using Registry = theirs::IPluginRegistry;
  using Register = bool (Registry::*)(Creator&, const char*);
  expect("registerCreator", slots.register_creator,
         slot(static_cast<Register>(&Registry::registerCreator)));
  expect("the list of creators", slots.list_creators, slot(list));
  expect("ILogger::log", slots.log, slot(&theirs::ILogger::log));
}

#if NV_TENSORRT_MAJOR == 8
static void check_plugins() {
  check_host<theirs::IPluginCreator>(ours::kSlots8, &theirs::IPluginRegistry::getPluginCreatorList);
  expect("kV2_DYNAMICEXT", ours::kDynamicExtTag,
         static_cast<long>(theirs::PluginVersion::kV2_DYNAMICEXT));
  METHOD(IPluginV2::getTensorRTVersion);
  METHOD(IPluginV2::getPluginType);
  METHOD(IPluginV2::getPluginVersion);
  METHOD(IPluginV2::getNbOutputs);
  CALL(IPluginV2::getStaticOutputDimensions, IPluginV2::getOutputDimensions);
  METHOD(IPluginV2::supportsFormat);
  SLOT(IPluginV2::configureWithFormat, IPluginV2::configureWithFormat);
  METHOD(IPluginV2::initialize);
  METHOD(IPluginV2::terminate);
  CALL(IPluginV2::getStaticWorkspaceSize, IPluginV2::getWorkspaceSize);
  SLOT(IPluginV2::enqueueStatic, IPluginV2::enqueue);
  METHOD(IPluginV2::getSerializationSize);
  METHOD(IPluginV2::serialize);
  METHOD(IPluginV2::destroy);
  METHOD(IPluginV2::clone);
  METHOD(IPluginV2::setPluginNamespace);
  METHOD(IPluginV2::getPluginNamespace);
  METHOD(IPluginV2Ext::getOutputDataType);
  METHOD(IPluginV2Ext::isOutputBroadcastAcrossBatch);
  METHOD(IPluginV2Ext::canBroadcastInputAcrossBatch);
  SLOT(IPluginV2Ext::configureStaticPlugin, IPluginV2Ext::configurePlugin);
  METHOD(IPluginV2Ext::attachToContext);
  METHOD(IPluginV2Ext::detachFromContext);
  METHOD(IPluginV2DynamicExt::supportsFormatCombination);

  // These names are overloaded in NVIDIA's class.
  using Ours = ours::IPluginV2DynamicExt;
  using Theirs = theirs::IPluginV2DynamicExt;
  using Desc = const theirs::PluginTensorDesc*;
  using Dynamic = const theirs::DynamicPluginTensorDesc*;
  const auto same = [](const char* name, auto our_method, auto their_method) {
    expect(name, slot(our_method), slot(their_method));
    expect(name, signature(our_method), signature(their_method));
  };
  same("getOutputDimensions", &Ours::getOutputDimensions,
       static_cast<theirs::DimsExprs (Theirs::*)(int, const theirs::DimsExprs*, int,
                                                 theirs::IExprBuilder&)>(
           &Theirs::getOutputDimensions));
  same("configurePlugin", &Ours::configurePlugin,
       static_cast<void (Theirs::*)(Dynamic, int, Dynamic, int)>(&Theirs::configurePlugin));
  same("getWorkspaceSize", &Ours::getWorkspaceSize,
       static_cast<size_t (Theirs::*)(Desc, int, Desc, int) const>(&Theirs::getWorkspaceSize));
  same("enqueue", &Ours::enqueue,
       static_cast<int (Theirs::*)(Desc, Desc, const void* const*, void* const*, void*,
                                   cudaStream_t)>(&Theirs::enqueue));

  METHOD(IPluginCreator::getTensorRTVersion);
  METHOD(IPluginCreator::getPluginName);
  METHOD(IPluginCreator::getPluginVersion);
  METHOD(IPluginCreator::getFieldNames);
  METHOD(IPluginCreator::createPlugin);
  METHOD(IPluginCreator::deserializePlugin);
  METHOD(IPluginCreator::setPluginNamespace);
  METHOD(IPluginCreator::getPluginNamespace);
}
#else
#define V3(name) METHOD(v_1_0::name)
// Neither class's getInterfaceInfo() reads its object, so neither needs to be constructed.
#define INFO(Class)                                                                             \
  {                                                                                             \
    alignas(16) char storage[64] = {};                                                          \
    const auto a = reinterpret_cast<ours::v_1_0::Class*>(storage)->Class::getInterfaceInfo();   \
    const auto b = reinterpret_cast<theirs::v_1_0::Class*>(storage)->Class::getInterfaceInfo(); \
    expect("the kind of " #Class, std::strcmp(a.kind, b.kind), 0);                              \
    expect("the version of " #Class, a.major * 100 + a.minor, b.major * 100 + b.minor);         \
  }

static void check_plugins() {
  check_host<theirs::IPluginCreatorInterface>(
      NV_TENSORRT_MAJOR == 10 ? ours::kSlots10 : ours::kSlots11,
      &theirs::IPluginRegistry::getAllCreators);
  VALUE(DataType::kBF16);
  VALUE(DataType::kINT64);
  VALUE(PluginFieldType::kINT64);
  VALUE(APILanguage::kCPP);
  VALUE(PluginCapabilityType::kCORE);
  VALUE(PluginCapabilityType::kBUILD);
  VALUE(PluginCapabilityType::kRUNTIME);
  VALUE(TensorRTPhase::kBUILD);
  VALUE(TensorRTPhase::kRUNTIME);
  SIZE(InterfaceInfo, InterfaceInfo);
  FIELD(InterfaceInfo, InterfaceInfo, kind);
  FIELD(InterfaceInfo, InterfaceInfo, major);
  FIELD(InterfaceInfo, InterfaceInfo, minor);
  INFO(IPluginV3);
  INFO(IPluginV3OneCore);
  INFO(IPluginV3OneBuild);
  INFO(IPluginV3OneRuntime);
  INFO(IPluginCreatorV3One);
  METHOD(IVersionedInterface::getAPILanguage);
  METHOD(IVersionedInterface::getInterfaceInfo);
  V3(IPluginV3::getCapabilityInterface);
  V3(IPluginV3::clone);
  V3(IPluginV3OneCore::getPluginName);
  V3(IPluginV3OneCore::getPluginVersion);
  V3(IPluginV3OneCore::getPluginNamespace);
  V3(IPluginV3OneBuild::configurePlugin);
  V3(IPluginV3OneBuild::getOutputDataTypes);
  V3(IPluginV3OneBuild::getOutputShapes);
  V3(IPluginV3OneBuild::supportsFormatCombination);
  V3(IPluginV3OneBuild::getNbOutputs);
  V3(IPluginV3OneBuild::getWorkspaceSize);
  V3(IPluginV3OneBuild::getValidTactics);
  V3(IPluginV3OneBuild::getNbTactics);
  V3(IPluginV3OneBuild::getTimingCacheID);
  V3(IPluginV3OneBuild::getFormatCombinationLimit);
  V3(IPluginV3OneBuild::getMetadataString);
  V3(IPluginV3OneRuntime::setTactic);
  V3(IPluginV3OneRuntime::onShapeChange);
  V3(IPluginV3OneRuntime::enqueue);
  V3(IPluginV3OneRuntime::attachToContext);
  V3(IPluginV3OneRuntime::getFieldsToSerialize);
  V3(IPluginCreatorV3One::createPlugin);
  V3(IPluginCreatorV3One::getFieldNames);
  V3(IPluginCreatorV3One::getPluginName);
  V3(IPluginCreatorV3One::getPluginVersion);
  V3(IPluginCreatorV3One::getPluginNamespace);
}
#endif

int main() {
  check_values();
  check_layouts();
  check_plugins();
  std::printf("TensorRT %d.%d: %d of %d checks failed\n", NV_TENSORRT_MAJOR, NV_TENSORRT_MINOR,
              failures, checks);
  return failures != 0;
}
